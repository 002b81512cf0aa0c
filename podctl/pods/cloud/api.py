"""The calls that podctl makes to the Cloud TPU API."""

import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic import ValidationError

from podctl.notices import notify
from podctl.pods.cloud.schema import GuestAttributes, Message, Node, Operation, Page, QueuedResource
from podctl.pods.google import gcloud
from podctl.pods.google.refusals import Refused
from podctl.pods.google.rest import Rest
from trainer.spec.errors import WorkError

T = TypeVar("T")
Reply = TypeVar("Reply", bound=Message)

EVERY_ZONE = "-"
_OPERATION_SECONDS = 1800


def pauses() -> Iterator[None]:
    """For polling: often at first, then every ten seconds."""
    seconds = 0.2
    while True:
        yield
        time.sleep(seconds)
        seconds = min(seconds * 1.3, 10)


class Api:
    def __init__(self, project: str) -> None:
        self.project, self.rest = project, Rest(project)

    @property
    def is_googles(self) -> bool:
        return ".googleapis.com/" in gcloud.endpoint("tpu")

    def deletion_url(self, resource: Node | QueuedResource) -> str:
        return f"{gcloud.endpoint('tpu')}/{_deletion_path(resource)}"

    def parent(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{zone}"

    def node(self, zone: str, name: str) -> Node | None:
        path = f"{self.parent(zone)}/nodes/{name}"
        return _unless_missing(lambda: self._call(Node, f"look up {name} in {zone}", "GET", path))

    def nodes(self, zone: str) -> list[Node]:
        return [node for page in self._list("nodes", zone) for node in page.nodes]

    def queued_resources(self, zone: str) -> list[QueuedResource]:
        return [request for page in self._list("queuedResources", zone) for request in page.queued_resources]

    def queue(self, zone: str, name: str, resource: QueuedResource) -> None:
        # With a request id, a retry cannot queue a second pod.
        query = {"queuedResourceId": name, "requestId": str(uuid.uuid4())}
        path = f"{self.parent(zone)}/queuedResources"
        self._operate(f"create {name} in {zone}", "POST", path, query, resource.as_json())

    def delete(self, resource: Node | QueuedResource) -> None:
        action = f"delete {resource.short_name}"
        _unless_missing(lambda: self._operate(action, "DELETE", _deletion_path(resource)))

    def set_metadata(self, node: Node, metadata: dict[str, str]) -> None:
        """Replaces the whole map."""
        action = f"add your SSH key to {node.short_name}"
        self._operate(action, "PATCH", node.name, {"updateMask": "metadata"}, {"metadata": metadata})

    def guest_attributes(self, node: Node) -> list[dict[str, str]]:
        """One mapping for each worker."""
        action, path = "read the workers' guest attributes", f"{node.name}:getGuestAttributes"
        workers = self._call(GuestAttributes, action, "POST", path, body={}).guest_attributes
        return [{item.key: item.value for item in worker.query_value.items} for worker in workers]

    def _call(
        self,
        reply: type[Reply],
        action: str,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Any = None,
    ) -> Reply:
        try:
            return reply.model_validate(self.rest.call(action, method, "tpu", path, query, body))
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise WorkError(
                f"Cannot {action}: podctl does not understand `{field}` in Cloud TPU's answer.",
                hint="See `podctl pod ls` for what has been done, and upgrade podctl.",
            ) from None

    def _pages(self, action: str, path: str) -> list[Page]:
        pages = [self._call(Page, action, "GET", path)]
        while token := pages[-1].next_page_token:
            pages.append(self._call(Page, action, "GET", path, {"pageToken": token}))
        for zone in (zone for page in pages for zone in page.unreachable):
            notify(f"Cloud TPU could not reach {zone.rpartition('/')[2]}, so its pods are left out.")
        return pages

    def _list(self, kind: str, zone: str) -> list[Page]:
        action = f"list the TPUs of {self.project}{'' if zone == EVERY_ZONE else f' in {zone}'}"
        try:
            return self._pages(action, f"{self.parent(zone)}/{kind}")
        except Refused as refusal:
            # Google does not promise that "-" stands for every zone.
            if zone != EVERY_ZONE or not (refusal.may_be_the_zone or refusal.status == 501):
                raise
            listed = self._pages(action, f"projects/{self.project}/locations")
            zones = [location.location_id for page in listed for location in page.locations]
            with ThreadPoolExecutor(16) as pool:
                by_zone = list(pool.map(lambda each: self._list_if_allowed(kind, each), zones))
            if not any(by_zone):  # Then it is no zone's doing, and "no pods" would be wrong.
                raise
            return [page for pages in by_zone for page in pages]

    def _list_if_allowed(self, kind: str, zone: str) -> list[Page]:
        try:
            return self._list(kind, zone)
        except Refused as refusal:
            if not refusal.may_be_the_zone:
                notify(refusal.message)
            return []

    def _operate(
        self, action: str, method: str, path: str, query: dict[str, str] | None = None, body: Any = None
    ) -> None:
        """Start a long-running operation, and wait for it."""
        operation = self._call(Operation, action, method, path, query, body)
        deadline = time.monotonic() + _OPERATION_SECONDS
        for _ in pauses():
            if operation.done:
                break
            if time.monotonic() > deadline:
                raise WorkError(
                    f"Cloud TPU has not managed to {action} in {_OPERATION_SECONDS // 60} minutes.",
                    hint="It goes on trying. See `podctl pod ls`.",
                )
            operation = self._call(Operation, action, "GET", operation.name)
        if operation.error:
            raise Refused.of(action, operation.error.code, operation.error.message)


def _deletion_path(resource: Node | QueuedResource) -> str:
    return resource.name if isinstance(resource, Node) else f"{resource.name}?force=true"


def _unless_missing(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except Refused as refusal:
        if refusal.status == 404:
            return None
        raise
