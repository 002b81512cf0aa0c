"""The parts of Compute Engine's JSON (v1) that podctl reads. Its requests are built in `blueprint.py`."""

import re
from collections.abc import Mapping
from typing import Annotated, Generic, Self, TypeVar

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from podctl.pods.gcp.api import Entries, Entry, Message, Paged, nested
from podctl.pods.gcp.refusals import Refused

Enum = Annotated[str, BeforeValidator(str)]  # A new value may arrive as a bare number.
INSTANCES, GROUPS = "instances", "instanceGroupManagers"
TEMPLATES, POLICIES = "instanceTemplates", "resourcePolicies"
NOTICE_FIELD = "preemptionNoticeDuration"


def path_of(url: str) -> str:
    """Return the URL from `projects/` on. Its host is dropped, so the token goes only to our endpoint."""
    return url[max(url.find("projects/"), 0) :]


def last_part(url: str) -> str:
    return url.rpartition("/")[2]


class Resource(Message):
    id: int = 0
    name: str = ""
    description: str = ""
    self_link: str = ""

    @property
    def path(self) -> str:
        """Return the path, in the form projects/PROJECT/SCOPE/COLLECTION/NAME."""
        return path_of(self.self_link)

    @property
    def scope(self) -> str:
        """Return the scope, which is zones/ZONE, regions/REGION or global."""
        return "/".join(self.path.split("/")[2:-2])


class Error(Message):
    code: Enum = ""
    message: str = ""


class Errors(Message):
    errors: list[Error] = []

    @property
    def reject_preemption_notice(self) -> bool:
        return any(re.search(r"(?i)preemption.?notice", error.message) for error in self.errors)

    def refusal(self, action: str, status: int = 0) -> Refused:
        reason = " ".join(dict.fromkeys(error.message for error in self.errors)) or "it failed"
        return Refused(action, status or 500, reason, [error.code for error in self.errors])


class Operation(Resource):
    status: Enum = ""
    operation_type: str = ""
    target_link: str = ""
    target_id: int = 0
    error: Errors = Errors.model_construct()
    http_error_status_code: int = 0

    @property
    def is_done(self) -> bool:
        return self.status == "DONE"


class Metadata(Entries):
    fingerprint: str = ""

    @classmethod
    def from_mapping(cls, values: Mapping[str, str], fingerprint: str = "") -> Self:
        items = [Entry(key=key, value=value) for key, value in values.items()]
        return cls(fingerprint=fingerprint, items=items)


class Scheduling(Message):
    provisioning_model: Enum = ""
    preemptible: bool = False

    @property
    def is_spot(self) -> bool:
        return self.preemptible or self.provisioning_model == "SPOT"

    @property
    def tier(self) -> str:
        """Return the provisioning model, which decides the VM's price."""
        return "SPOT" if self.is_spot else self.provisioning_model or "STANDARD"


class AttachedDisk(Message):
    source: str = ""
    auto_delete: bool = False


class InstanceProperties(Message):
    machine_type: str = ""
    labels: dict[str, str] = {}
    scheduling: Scheduling = Scheduling.model_construct()


class Instance(InstanceProperties, Resource):
    status: Enum = ""
    status_message: str = ""
    metadata: Metadata = Metadata.model_construct()
    disks: list[AttachedDisk] = []
    internal_address: str = nested("network_interfaces", 0, "networkIP", default="")
    external_address: str = nested("network_interfaces", 0, "access_configs", 0, "natIP", default="")
    reservation: str = nested(
        "resource_status", "reservation_consumption_info", "consumed_reservation", default=""
    )

    @property
    def zone(self) -> str:
        return last_part(self.scope)

    @property
    def group_key(self) -> str | None:
        """Return the `Group.key` of the group that created this instance, if one did."""
        creator = self.metadata.by_key.get("created-by", "")
        return _without_project(creator) if "/instanceGroupManagers/" in creator else None


class Template(Resource):
    properties: InstanceProperties = InstanceProperties.model_construct()


class Policy(Resource):
    topology: str = nested("workload_policy", "accelerator_topology", default="")


class Slice(Message):
    state: Enum = ""
    errors: list[Error] = nested("state_details", "error", "errors", default=[])


class GroupStatus(Message):
    is_stable: bool = False  # The group has no action under way or planned.
    slices: list[Slice] = nested("applied_accelerator_topologies", default=[])
    is_creating: bool = nested("bulk_instance_operation", "in_progress", default=False)
    errors: list[Error] = nested(
        "bulk_instance_operation", "last_progress_check", "error", "errors", default=[]
    )


class Zone(Message):
    zone: str = ""


class Group(Resource):
    target_size: int = 0
    instance_template: str = ""
    versioned_template: str = nested("versions", 0, "instance_template", default="")
    workload_policy: str = nested("resource_policies", "workload_policy", default="")
    distribution: list[Zone] = nested("distribution_policy", "zones", default=[])
    status: GroupStatus = GroupStatus.model_construct()

    @property
    def key(self) -> str:
        return _without_project(self.path)

    @property
    def template_path(self) -> str:
        return path_of(self.versioned_template or self.instance_template)

    @property
    def policy_path(self) -> str:
        return path_of(self.workload_policy)

    @property
    def zones(self) -> list[str]:
        """Return the zones that the group's VMs may be in."""
        if self.scope.startswith("zones/"):
            return [last_part(self.scope)]
        return [last_part(entry.zone) for entry in self.distribution]


class Member(Message):
    """A group's view of one of its VMs, which need not exist yet."""

    instance: str = ""
    current_action: Enum = ""
    errors: list[Error] = nested("last_attempt", "errors", "errors", default=[])


class Members(Paged):
    managed_instances: list[Member] = []


Item = TypeVar("Item", bound=Resource)


class Page(Paged, Generic[Item]):
    items: list[Item] = []


class Scoped(Message, Generic[Item]):
    """A zone's or a region's part of an aggregated list. Its one list is named after the collection."""

    items: list[Item] = Field([], validation_alias=AliasChoices(INSTANCES, GROUPS, TEMPLATES, POLICIES))


class AggregatedPage(Paged, Generic[Item]):
    items: dict[str, Scoped[Item]] = {}
    unreachables: list[str] = []


class RawJson(Message):
    """A reply that keeps all of its fields, so that they can be copied into a request."""

    model_config = ConfigDict(extra="allow")


def _without_project(path: str) -> str:
    """Drop the project from a path, because some paths have its number and others its id."""
    return "/".join(path.split("/")[-4:])
