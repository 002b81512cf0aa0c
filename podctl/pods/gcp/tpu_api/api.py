"""The calls that podctl makes to the Cloud TPU API.

Google's client, `google-cloud-tpu`, is not used because it fails on a reply with a type that it does not
know, and the API keeps adding types.
"""

import functools
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from podctl.notices import notify
from podctl.pods.gcp.api import GcpApi, GuestAttributes, unless_missing
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.tpu_api.schema import (
    AlphaTerms,
    Node,
    Operation,
    Page,
    QueuedResource,
    WorkersAttributes,
)

EVERY_ZONE = "-"


class TpuApi(GcpApi):
    SERVICE, TITLE = "tpu", "Cloud TPU"

    def deletion_url(self, resource: Node | QueuedResource) -> str:
        return self.url(_deletion_path(resource))

    def parent(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{zone}"

    def node(self, zone: str, name: str) -> Node | None:
        path = f"{self.parent(zone)}/nodes/{name}"
        return unless_missing(lambda: self._call(Node, f"look up {name} in {zone}", "GET", path))

    def check_zone(self, zone: str) -> None:
        self.nodes(zone)

    def nodes(self, zone: str) -> list[Node]:
        return [node for page in self._list("nodes", zone) for node in page.nodes]

    def queued_resources(self, zone: str) -> list[QueuedResource]:
        return [request for page in self._list("queuedResources", zone) for request in page.queued_resources]

    def alpha_terms(self, resource: Node | QueuedResource) -> AlphaTerms:
        action = f"read on what terms {resource.short_name} was made"
        return self._call(AlphaTerms, action, "GET", resource.name, version="v2alpha1")

    def queue(self, zone: str, name: str, resource: QueuedResource) -> None:
        # With a request id, a retry cannot queue a second pod.
        query = {"queuedResourceId": name, "requestId": str(uuid.uuid4())}
        path = f"{self.parent(zone)}/queuedResources"
        self._operate(f"create {name} in {zone}", "POST", path, query=query, body=resource.as_json())

    def delete(self, resource: Node | QueuedResource) -> None:
        action = f"delete {resource.short_name}"
        unless_missing(lambda: self._operate(action, "DELETE", _deletion_path(resource)))

    def replace_metadata(self, node: Node, metadata: dict[str, str]) -> None:
        action, query = f"add your SSH key to {node.short_name}", {"updateMask": "metadata"}
        self._operate(action, "PATCH", node.name, query=query, body={"metadata": metadata})

    def guest_attributes(self, node: Node) -> list[GuestAttributes]:
        action, path = "read the workers' guest attributes", f"{node.name}:getGuestAttributes"
        return self._call(WorkersAttributes, action, "POST", path, body={}).guest_attributes

    def _listing(self, action: str, path: str) -> list[Page]:
        pages = self._pages(Page, action, "GET", path)
        for zone in (zone for page in pages for zone in page.unreachable):
            notify(f"Cloud TPU could not reach {zone.rpartition('/')[2]}, so its pods are left out.")
        return pages

    def _list(self, kind: str, zone: str) -> list[Page]:
        action = f"list the TPUs of {self.project}{'' if zone == EVERY_ZONE else f' in {zone}'}"
        try:
            return self._listing(action, f"{self.parent(zone)}/{kind}")
        except Refused as refusal:
            # Google does not promise that "-" stands for every zone.
            may_be_the_wildcard = zone == EVERY_ZONE and (refusal.may_be_the_zone or refusal.status == 501)
            if refusal.is_api_off or not may_be_the_wildcard:
                raise
            listed = self._listing(action, f"projects/{self.project}/locations")
            zones = [location.location_id for page in listed for location in page.locations]
            with ThreadPoolExecutor(16) as pool:
                by_zone = list(pool.map(functools.partial(self._list_if_allowed, kind), zones))
            if not any(by_zone):  # Every zone refused, so an empty list would hide the real error.
                raise
            return [page for pages in by_zone for page in pages]

    def _list_if_allowed(self, kind: str, zone: str) -> list[Page]:
        try:
            return self._list(kind, zone)
        except Refused as refusal:
            if not refusal.may_be_the_zone:
                notify(refusal.message)
            return []

    def _operate(self, action: str, method: str, path: str, **options: Any) -> None:
        """Start a long-running operation, and wait for it."""
        operation = self._call(Operation, action, method, path, **options)
        for _ in self._operation_polls(action):
            if operation.done:
                break
            operation = self._call(Operation, action, "GET", operation.name)
        if operation.error:
            raise Refused.from_grpc(action, operation.error.code, operation.error.message)


def _deletion_path(resource: Node | QueuedResource) -> str:
    return resource.name if isinstance(resource, Node) else f"{resource.name}?force=true"
