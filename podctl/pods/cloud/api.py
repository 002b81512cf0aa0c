"""Calls to Google Cloud for one project, with deadlines, retries and plain errors."""

import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import requests
from google.api_core import exceptions
from google.auth.exceptions import RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud import tpu_v2

from podctl.notices import notify
from podctl.pods.cloud import gcloud
from podctl.pods.cloud.credentials import LOGIN_HINT, find_credentials
from trainer.spec.errors import RequestError, UserError, WorkError

T = TypeVar("T")

EVERY_ZONE = "-"
_CALL_SECONDS = 30
_TRIES = 6
_TRIES_WITH_NO_ANSWER = 3
_OPERATION_SECONDS = 1800
_VERSIONS = {"tpu": "v2", "compute": "compute/v1", "oslogin": "v1"}
# An allocation quota gets the same status as a rate limit, and waiting does not help it.
_LASTING_429 = re.compile(r"quota|capacity", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"per (minute|second)|\brate\b|requests", re.IGNORECASE)


class Refused(UserError):
    """Google Cloud answered, and said no."""

    def __init__(self, action: str, status: int, reason: str) -> None:
        super().__init__(f"Cannot {action}: {reason.rstrip('.')}.", hint=_hint(status, reason))
        self.status = status
        self.exit_status = (
            RequestError.exit_status if status in (400, 401, 403, 404) else WorkError.exit_status
        )

    @classmethod
    def of(cls, action: str, status: Any) -> "Refused":
        """From the `google.rpc.Status` of an operation or a queued resource."""
        return cls(
            action, exceptions.from_grpc_status(status.code, "").code or 500, status.message or "it failed"
        )


def _hint(status: int, reason: str) -> str | None:
    if "capacity" in reason.lower():
        return "Try again later, or in another zone with --zone."
    if status == 429 and not _RATE_LIMIT.search(reason):
        return (
            "Preempted and suspended pods hold quota until they are deleted: see `podctl pod ls` and "
            "`podctl pod delete`. Spot pods have a quota of their own."
        )
    if status == 401:
        return LOGIN_HINT
    if status == 403:
        return "Check the project, that the API is enabled in it, and your account's roles."
    return "Try again in a while." if status == 429 or status >= 500 else None


def pauses() -> Iterator[None]:
    """For polling: often at first, then every ten seconds."""
    seconds = 0.2
    while True:
        yield
        time.sleep(seconds)
        seconds = min(seconds * 1.3, 10)


class Api:
    def __init__(self, project: str) -> None:
        self.project = project
        self._credentials = find_credentials()
        self._connect()

    @property
    def account(self) -> str | None:
        return getattr(self._credentials[0], "account", None) or gcloud.setting("core", "account")

    @property
    def is_googles(self) -> bool:
        return _endpoint("tpu").endswith(".googleapis.com")

    def deletion_url(self, resource: tpu_v2.Node | tpu_v2.QueuedResource) -> str:
        force = "" if isinstance(resource, tpu_v2.Node) else "?force=true"
        return f"{_endpoint('tpu')}/{_VERSIONS['tpu']}/{resource.name}{force}"

    def parent(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{zone}"

    def node(self, zone: str, name: str) -> tpu_v2.Node | None:
        path = f"{self.parent(zone)}/nodes/{name}"
        return _unless_missing(lambda: self._tpu(f"look up {name} in {zone}", "get_node", name=path))

    def nodes(self, zone: str) -> list[tpu_v2.Node]:
        return self._list("nodes", zone)

    def queued_resources(self, zone: str) -> list[tpu_v2.QueuedResource]:
        return self._list("queued_resources", zone)

    def queue(self, zone: str, name: str, resource: tpu_v2.QueuedResource) -> None:
        action = f"create {name} in {zone}"
        operation = self._tpu(
            action,
            "create_queued_resource",
            parent=self.parent(zone),
            queued_resource_id=name,
            queued_resource=resource,
            request_id=str(uuid.uuid4()),  # so that a retry cannot queue a second pod
        )
        self._finish(action, operation)

    def delete(self, resource: tpu_v2.Node | tpu_v2.QueuedResource) -> None:
        action = f"delete {resource.name.rpartition('/')[2]}"
        is_node = isinstance(resource, tpu_v2.Node)
        method, extra = ("delete_node", {}) if is_node else ("delete_queued_resource", {"force": True})
        _unless_missing(lambda: self._finish(action, self._tpu(action, method, name=resource.name, **extra)))

    def set_metadata(self, node: tpu_v2.Node, metadata: dict[str, str]) -> None:
        """Replaces the whole map."""
        action = f"add your SSH key to {node.name.rpartition('/')[2]}"
        changed = tpu_v2.Node(name=node.name, metadata=metadata)
        self._finish(
            action, self._tpu(action, "update_node", node=changed, update_mask={"paths": ["metadata"]})
        )

    def guest_attributes(self, node: tpu_v2.Node) -> list[dict[str, str]]:
        """One mapping for each worker."""
        answer = self._tpu("read the workers' guest attributes", "get_guest_attributes", name=node.name)
        return [
            {item.key: item.value for item in worker.query_value.items} for worker in answer.guest_attributes
        ]

    def rest(self, action: str, service: str, path: str, body: Any = None) -> Any:
        """For the three calls outside Cloud TPU, which are not worth two more client libraries."""

        def call() -> Any:
            url = f"{_endpoint(service)}/{_VERSIONS[service]}/{path}"
            method = "GET" if body is None else "POST"
            response = self._session.request(method, url, json=body, timeout=_CALL_SECONDS)
            if not response.ok:
                raise exceptions.from_http_response(response)
            return response.json()

        return self._call(action, call)

    def _connect(self) -> None:
        options = {"api_endpoint": _endpoint("tpu")}
        self._client = tpu_v2.TpuClient(
            credentials=self._credentials[0], transport="rest", client_options=options
        )
        self._session = AuthorizedSession(self._credentials[0])

    def _tpu(self, action: str, method: str, **request: Any) -> Any:
        return self._call(action, lambda: getattr(self._client, method)(request, timeout=_CALL_SECONDS))

    def _list(self, kind: str, zone: str) -> list[Any]:
        """Page by page, because the client's pager forgets the unreachable zones of all but the last."""
        action = f"list the TPUs of {self.project}{'' if zone == EVERY_ZONE else f' in {zone}'}"
        found, token = [], ""
        try:
            while True:
                page = self._tpu(action, f"list_{kind}", parent=self.parent(zone), page_token=token)
                found += getattr(page, kind)
                for silent in page.unreachable:
                    notify(
                        f"Cloud TPU could not reach {silent.rpartition('/')[2]}, so its pods are left out."
                    )
                if not (token := page.next_page_token):
                    return found
        except Refused as refusal:
            if zone != EVERY_ZONE or refusal.status not in (400, 403, 404, 501):
                raise
        # Google does not promise that "-" stands for every zone.
        with ThreadPoolExecutor(16) as pool:
            lists = pool.map(lambda each: self._list_if_allowed(kind, each), self._zones(action))
            return [resource for listed in lists for resource in listed]

    def _list_if_allowed(self, kind: str, zone: str) -> list[Any]:
        try:
            return self._list(kind, zone)
        except Refused as refusal:
            if refusal.status not in (403, 404):  # A project may be barred from some zones.
                notify(refusal.message)
            return []

    def _zones(self, action: str) -> Iterator[str]:
        token = ""
        while True:
            page = self._tpu(action, "list_locations", name=f"projects/{self.project}", page_token=token)
            yield from (location.location_id for location in page.locations)
            if not (token := page.next_page_token):
                return

    def _finish(self, action: str, started: Any) -> None:
        operation, deadline = started.operation, time.monotonic() + _OPERATION_SECONDS
        for _ in pauses():
            if operation.done:
                break
            if time.monotonic() > deadline:
                raise WorkError(
                    f"Cloud TPU has not managed to {action} in {_OPERATION_SECONDS // 60} minutes.",
                    hint="It goes on trying. See `podctl pod ls`.",
                )
            operation = self._tpu(action, "get_operation", name=operation.name)
        if operation.error.code:
            raise Refused.of(action, operation.error)

    def _call(self, action: str, call: Callable[[], T]) -> T:
        """Default credentials may be stale, or another account's, while gcloud's login works."""
        try:
            result = _with_retries(action, call)
        except Refused as refusal:
            if refusal.status not in (401, 403) or len(self._credentials) == 1:
                raise
            self._credentials = self._credentials[1:]
            self._connect()
            try:
                return _with_retries(action, call)
            except Refused as second:
                raise (refusal if second.status == 401 else second) from None
        del self._credentials[1:]  # These are the right ones, so a later refusal is meant.
        return result


def _with_retries(action: str, call: Callable[[], T]) -> T:
    tries = 0
    while True:
        tries += 1
        try:
            return call()
        except RefreshError as error:
            raise Refused(action, 401, str(error.args[0])) from None
        except exceptions.GoogleAPICallError as error:
            # The client puts the method and the address in front.
            status, reason = error.code or 500, re.sub(r"^[A-Z]+ \S+: ", "", error.message)[:1000]
            is_lasting = _LASTING_429.search(reason) and not _RATE_LIMIT.search(reason)
            may_pass = status in (500, 502, 503, 504) or (status == 429 and not is_lasting)
            if tries >= _TRIES or not may_pass:
                raise Refused(action, status, reason) from None
        except (requests.RequestException, TransportError) as error:
            if tries >= _TRIES_WITH_NO_ANSWER:
                raise WorkError(
                    f"Cannot {action}: Google Cloud did not answer ({type(error).__name__}).",
                    hint="Check your network, and any proxy.",
                ) from None
        time.sleep(random.uniform(0.1, 0.2) * 2**tries)


def _endpoint(service: str) -> str:
    named = os.environ.get("PODCTL_TPU_ENDPOINT") or gcloud.setting("api_endpoint_overrides", service)
    address = (named or f"{service}.googleapis.com").rstrip("/").removesuffix(f"/{_VERSIONS[service]}")
    return address if "://" in address else f"https://{address}"


def _unless_missing(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except Refused as refusal:
        if refusal.status == 404:
            return None
        raise
