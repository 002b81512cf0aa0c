"""The parts of Compute Engine's JSON (v1) that podctl reads. Its requests are built in `blueprint.py`."""

import re
from collections.abc import Mapping
from typing import Annotated, Generic, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field

from podctl.pods.gcp.messages import Entry, Message
from podctl.pods.gcp.refusals import Refused

Enum = Annotated[str, BeforeValidator(str)]  # A new value may arrive as a bare number.
NOTICE_FIELD = "preemptionNoticeDuration"


def path_of(url: str) -> str:
    """From `projects/` on. A URL's host is never called: the token is for the API's endpoint alone."""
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
        """projects/PROJECT/SCOPE/COLLECTION/NAME"""
        return path_of(self.self_link)

    @property
    def scope(self) -> str:
        """zones/ZONE, regions/REGION or global"""
        return "/".join(self.path.split("/")[2:-2])


class Error(Message):
    code: Enum = ""
    message: str = ""


class Errors(Message):
    errors: list[Error] = []

    @property
    def is_about_the_notice(self) -> bool:
        return any(re.search(r"(?i)preemption.?notice", each.message) for each in self.errors)

    def refusal(self, action: str, status: int = 0) -> Refused:
        reason = " ".join(dict.fromkeys(each.message for each in self.errors)) or "it failed"
        return Refused(action, status or 500, reason, [each.code for each in self.errors])


_NO_ERRORS = Errors.model_construct()


class Operation(Resource):
    status: Enum = ""
    operation_type: str = ""
    target_link: str = ""
    target_id: int = 0
    error: Errors = _NO_ERRORS
    http_error_status_code: int = 0

    @property
    def is_done(self) -> bool:
        return self.status == "DONE"


class Metadata(Message):
    fingerprint: str = ""
    items: list[Entry] = []

    @classmethod
    def of(cls, values: Mapping[str, str], fingerprint: str = "") -> Self:
        items = [Entry(key=key, value=value) for key, value in values.items()]
        return cls(fingerprint=fingerprint, items=items)

    @property
    def by_key(self) -> dict[str, str]:
        return {item.key: item.value for item in self.items}


class Scheduling(Message):
    provisioning_model: Enum = ""
    preemptible: bool = False

    @property
    def is_spot(self) -> bool:
        return self.preemptible or self.provisioning_model == "SPOT"

    @property
    def tier(self) -> str:
        """What decides a VM's price."""
        return "SPOT" if self.is_spot else self.provisioning_model or "STANDARD"


class AccessConfig(Message):
    nat_ip: str = Field("", alias="natIP")


class NetworkInterface(Message):
    network_ip: str = Field("", alias="networkIP")
    access_configs: list[AccessConfig] = []


class AttachedDisk(Message):
    source: str = ""
    auto_delete: bool = False


class InstanceProperties(Message):
    machine_type: str = ""
    labels: dict[str, str] = {}
    scheduling: Scheduling = Scheduling.model_construct()


class ReservationUse(Message):
    consumed_reservation: str = ""


class ResourceStatus(Message):
    reservation_consumption_info: ReservationUse = ReservationUse.model_construct()


class Instance(InstanceProperties, Resource):
    resource_status: ResourceStatus = ResourceStatus.model_construct()
    status: Enum = ""
    status_message: str = ""
    metadata: Metadata = Metadata.model_construct()
    network_interfaces: list[NetworkInterface] = []
    disks: list[AttachedDisk] = []

    @property
    def zone(self) -> str:
        return last_part(self.scope)

    @property
    def internal_address(self) -> str:
        return next((each.network_ip for each in self.network_interfaces), "")

    @property
    def external_address(self) -> str:
        return next(
            (each.nat_ip for first in self.network_interfaces[:1] for each in first.access_configs), ""
        )

    @property
    def group_key(self) -> str | None:
        """Of the group that made it, if one did."""
        creator = self.metadata.by_key.get("created-by", "")
        return _without_project(creator) if "/instanceGroupManagers/" in creator else None


class Template(Resource):
    properties: InstanceProperties = InstanceProperties.model_construct()


class WorkloadPolicy(Message):
    accelerator_topology: str = ""


class Policy(Resource):
    workload_policy: WorkloadPolicy = WorkloadPolicy.model_construct()


class Check(Message):
    error: Errors = _NO_ERRORS


class Topology(Message):
    state: Enum = ""
    state_details: Check = Check.model_construct()


class BulkOperation(Message):
    in_progress: bool = False
    last_progress_check: Check = Check.model_construct()


class GroupStatus(Message):
    is_stable: bool = False  # It is doing nothing, and has nothing planned.
    applied_accelerator_topologies: list[Topology] = []
    bulk_instance_operation: BulkOperation = BulkOperation.model_construct()


class GroupPolicies(Message):
    workload_policy: str = ""


class Zone(Message):
    zone: str = ""


class Distribution(Message):
    zones: list[Zone] = []


class Version(Message):
    instance_template: str = ""


class Group(Resource):
    target_size: int = 0
    instance_template: str = ""
    versions: list[Version] = []
    resource_policies: GroupPolicies = GroupPolicies.model_construct()
    distribution_policy: Distribution = Distribution.model_construct()
    status: GroupStatus = GroupStatus.model_construct()

    @property
    def key(self) -> str:
        return _without_project(self.path)

    @property
    def template_path(self) -> str:
        return path_of(next((each.instance_template for each in self.versions), "") or self.instance_template)

    @property
    def policy_path(self) -> str:
        return path_of(self.resource_policies.workload_policy)

    @property
    def zones(self) -> list[str]:
        """That its VMs may be in."""
        if self.scope.startswith("zones/"):
            return [last_part(self.scope)]
        return [last_part(each.zone) for each in self.distribution_policy.zones]


class Attempt(Message):
    errors: Errors = _NO_ERRORS


class Member(Message):
    """A group's view of one of its VMs, which need not exist yet."""

    instance: str = ""
    current_action: Enum = ""
    last_attempt: Attempt = Attempt.model_construct()


class Members(Message):
    managed_instances: list[Member] = []
    next_page_token: str = ""


Item = TypeVar("Item", bound=Resource)


class Page(Message, Generic[Item]):
    items: list[Item] = []
    next_page_token: str = ""


class Scoped(Message, Generic[Item]):
    """A zone's or a region's part of an aggregated list. Its one list is named after the collection."""

    instances: list[Item] = []
    instance_group_managers: list[Item] = []
    instance_templates: list[Item] = []
    resource_policies: list[Item] = []

    @property
    def items(self) -> list[Item]:
        return (
            self.instances
            or self.instance_group_managers
            or self.instance_templates
            or self.resource_policies
        )


class AggregatedPage(Message, Generic[Item]):
    items: dict[str, Scoped[Item]] = {}
    unreachables: list[str] = []
    next_page_token: str = ""


class Verbatim(Message):
    """With every field, to be copied."""

    model_config = ConfigDict(extra="allow")


def _without_project(path: str) -> str:
    """A project goes by its number in some places, and by its id in others."""
    return "/".join(path.split("/")[-4:])
