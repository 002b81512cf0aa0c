"""The calls that podctl makes to the Compute Engine API.

Google's client, `google-cloud-compute`, is not used because it takes 36 MB, and 1.2 s to import. That is
three times as long as a whole `pod show`.
"""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from podctl.notices import notify
from podctl.pods.gcp.api import GcpApi, GuestAttributes, unless_missing
from podctl.pods.gcp.compute.schema import (
    GROUPS,
    POLICIES,
    TEMPLATES,
    AggregatedPage,
    Group,
    Instance,
    Item,
    Member,
    Members,
    Metadata,
    Operation,
    Page,
    RawJson,
    Resource,
    last_part,
    path_of,
)
from podctl.pods.gcp.refusals import Refused
from podctl.pods.reference import region_of


class ComputeEngineApi(GcpApi):
    SERVICE, TITLE = "compute", "Compute Engine"

    def in_zone(self, zone: str, *parts: str) -> str:
        return "/".join(["projects", self.project, "zones", zone, *parts])

    def in_region(self, zone: str, *parts: str) -> str:
        return "/".join(["projects", self.project, "regions", region_of(zone), *parts])

    def get(self, kind: type[Item], path: str) -> Item | None:
        return unless_missing(lambda: self._call(kind, f"look up {_named(path)}", "GET", path))

    def check_zone(self, zone: str) -> None:
        self._call(Resource, f"look up the zone {zone}", "GET", self.in_zone(zone))

    def raw_json(self, url: str) -> dict[str, Any]:
        return self._call(RawJson, f"read {_named(url)}", "GET", path_of(url)).model_dump()

    def list_all_zones(self, kind: type[Item], collection: str, name_pattern: str | None) -> list[Item]:
        action = f"list the TPUs of {self.project} in Compute Engine"
        path = f"projects/{self.project}/aggregated/{collection}"
        query = {"filter": f"name eq {name_pattern}"} if name_pattern else {}
        pages = self._pages(AggregatedPage[kind], action, "GET", path, **query)  # type: ignore[valid-type]
        for place in (place for page in pages for place in page.unreachables):
            notify(f"Compute Engine could not reach {last_part(place)}, so its pods are left out.")
        return [item for page in pages for scoped in page.items.values() for item in scoped.items]

    def members(self, group: Group) -> list[Member]:
        action, path = f"list the VMs of {group.name}", f"{group.path}/listManagedInstances"
        pages = unless_missing(lambda: self._pages(Members, action, "POST", path)) or []
        return [member for page in pages for member in page.managed_instances]

    def instances(self, members: Sequence[Member]) -> list[Instance]:
        """Return the members' instances that exist, with one call for each zone instead of each VM."""
        paths = {path_of(member.instance) for member in members if member.instance}
        prefix = os.path.commonprefix(list(map(last_part, paths)))  # noqa: RUF071 (of names)
        query = {"filter": f"name eq {prefix}.*"}
        return [
            instance
            for collection in sorted({path.rpartition("/")[0] for path in paths})
            for page in self._pages(Page[Instance], "list the pod's VMs", "GET", collection, **query)
            for instance in page.items
            if instance.path in paths
        ]

    def operations(self, scope: str, condition: str) -> list[Operation]:
        """List Compute Engine's operations. Return none if this account's role may not list them."""
        action, path = "list the pod's operations", f"{scope}/operations"
        try:
            pages = self._pages(Page[Operation], action, "GET", path, filter=condition)
        except Refused as refusal:
            if refusal.may_be_the_zone:
                return []
            raise
        return [operation for page in pages for operation in page.items]

    def host_keys(self, instance: Instance) -> tuple[str, ...]:
        action, path = f"read the host keys of {instance.name}", f"{instance.path}/getGuestAttributes"
        return self._call(GuestAttributes, action, "GET", path, query={"queryPath": "hostkeys/"}).host_keys

    def insert(
        self, collection: str, body: Mapping[str, Any], is_queued: Callable[[], bool] = lambda: False
    ) -> None:
        """Create a resource. `is_queued` ends the wait early, since a VM can wait hours for capacity."""
        action = "create " + _named(f"{collection}/{body['name']}")
        self._operate(action, "POST", collection, body=body, should_stop_waiting=is_queued)

    def delete(self, resource: Resource) -> None:
        unless_missing(lambda: self._operate(f"delete {_named(resource.path)}", "DELETE", resource.path))

    def resize(self, group: Group, size: int) -> None:
        self._operate(f"resize {group.name} to {size}", "POST", f"{group.path}/resize", {"size": str(size)})

    def replace_metadata(self, instance: Instance, values: Mapping[str, str]) -> None:
        """Replace all of the instance's metadata. This fails if it has changed since `instance` was read."""
        body = Metadata.from_mapping(values, instance.metadata.fingerprint).as_json()
        action, path = f"add your SSH key to {instance.name}", f"{instance.path}/setMetadata"
        self._operate(action, "POST", path, body=body)

    def _operate(
        self,
        action: str,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        should_stop_waiting: Callable[[], bool] = lambda: False,
    ) -> None:
        # With a request id, a retry returns the first try's operation instead of starting another.
        query = {**(query or {}), "requestId": str(uuid.uuid4())}
        operation = self._call(Operation, action, method, path, query=query, body=body)
        for _ in self._operation_polls(action):
            if not operation.is_done:
                operation = self._call(Operation, action, "GET", operation.path)
            if operation.is_done or should_stop_waiting():
                break
        if operation.error.errors:
            raise operation.error.refusal(action, operation.http_error_status_code)


def _named(path: str) -> str:
    *_, place, collection, name = path.split("/")
    noun = {GROUPS: "the group ", TEMPLATES: "the template ", POLICIES: "the policy "}.get(collection, "")
    return f"{noun}{name}" if place == "global" else f"{noun}{name} in {place}"
