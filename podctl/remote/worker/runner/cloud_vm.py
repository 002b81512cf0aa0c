"""Poll a Cloud TPU VM's metadata server, and delete its pod. Only the addresses in the orders are used."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import threading
import time
import urllib.error
import urllib.request
from typing import Any

from ..protocol.errors import TRANSIENT_STATUSES

FAULTS = (OSError, ValueError, http.client.HTTPException)

_POLL_SECONDS = 2
_CALL_SECONDS = 20
_SECONDS_TO_DELETE = 3600
_LONGEST_PAUSE_SECONDS = 30
_PATH = re.compile(r"/projects/.*")
# Compute Engine's rate limits come as 403, and both APIs answer 400 while a resource is changing.
_BUSY = re.compile(
    r"(?i)rate_?limit_?exceeded|resource_?not_?ready|state is (deleting|provisioning|suspending)"
)
# A Cloud TPU operation fails with a code of google/rpc/code.proto. The codes that are left out are final.
_STATUS_OF_GRPC_CODE = {2: 500, 4: 504, 5: 404, 8: 429, 10: 409, 13: 500, 14: 503}
# Each row has a metadata key, its normal value, and the name of the notice that any other value means.
_NOTICES = (
    ("maintenance-event", "NONE", "a maintenance notice"),
    ("preempted", "FALSE", "a preemption notice"),
)


def read_metadata(server: str, key: str) -> str:
    request = urllib.request.Request(
        f"http://{server}/computeMetadata/v1/instance/{key}", headers={"Metadata-Flavor": "Google"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5) as answer:
        return str(answer.read(1 << 16).decode().strip())


class Notices:
    """Polls for maintenance and preemption notices, and adds each to `new` once."""

    def __init__(self, server: str) -> None:
        self._server = server
        self.new: list[str] = []
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        seen: dict[str, str] = {}
        while True:
            for key, normal, name in _NOTICES:
                with contextlib.suppress(*FAULTS):
                    value = read_metadata(self._server, key)
                    if value not in (normal, seen.get(key)):
                        self.new.append(name)
                    seen[key] = value
            time.sleep(_POLL_SECONDS)


class _ApiError(Exception):
    """Google Cloud refused a call, an operation failed, or no answer came."""

    def __init__(self, reason: str, *, is_transient: bool, status: int = 0) -> None:
        super().__init__(reason.rstrip("."))
        self.is_transient, self.status = is_transient, status

    @classmethod
    def from_reply(cls, status: int, error: Any) -> _ApiError:
        """`error` is the field of that name in a reply or in an operation."""
        error = error if isinstance(error, dict) else {}
        reason = next(iter(error.get("errors") or ()), error).get("message") or f"HTTP {status}"
        is_transient = status in TRANSIENT_STATUSES or status == 409 or bool(_BUSY.search(json.dumps(error)))
        return cls(reason, is_transient=is_transient, status=status)


def delete_pod(addresses: list[str], metadata_server: str | None) -> str | None:
    """Delete the pod as the VM's service account, and return what went wrong, if anything did.

    This retries transient errors, and polls each operation. A successful deletion ends this VM before it
    returns.
    """
    deadline, pause = time.monotonic() + _SECONDS_TO_DELETE, 1.0
    operations: dict[str, dict[str, Any]] = {}
    remaining = addresses[::-1]  # Delete the first address last, since this worker belongs to it.
    while True:
        problem = "its deletion is still under way"
        for address in remaining.copy():
            try:
                if _advance_deletion(address, operations, metadata_server):
                    remaining.remove(address)
            except _ApiError as error:
                problem = str(error)
                if not error.is_transient:
                    return f"the pod cannot delete itself: {problem}."
        if not remaining:
            return None
        if time.monotonic() > deadline:
            return f"the pod has not deleted itself in {_SECONDS_TO_DELETE // 60} minutes: {problem}."
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)


def _advance_deletion(address: str, operations: dict[str, dict[str, Any]], server: str | None) -> bool:
    """Request a deletion, or poll its operation. Return whether there is nothing more to do."""
    operation = operations.get(address)
    try:
        if operation is None:
            operation = operations[address] = _call("DELETE", address, server)
        else:
            # The token goes only to the API's own endpoint, and never to a host that a reply names.
            name = operation.get("selfLink") or operation.get("name", "")
            operation = _call(
                "GET", _PATH.sub(f"/projects/{name.partition('projects/')[2]}", address), server
            )
    except _ApiError as refusal:
        # An account may be allowed to delete, and not to read the operation.
        if refusal.status == 404 or (operation is not None and not refusal.is_transient):
            return True
        raise
    if error := operation.get("error"):
        del operations[address]
        status = operation.get("httpErrorStatusCode") or _STATUS_OF_GRPC_CODE.get(error.get("code"), 400)
        if status != 404:
            raise _ApiError.from_reply(status, error)
    return bool(operation.get("done")) or operation.get("status") == "DONE"


def why_it_may_not_delete(permission: str, test_url: str, pod_url: str, server: str) -> str | None:
    """Return why the VM's service account may not delete the pod. None means that it may, or is unknown.

    This asks the project's `testIamPermissions`, which may miss a role that has a condition on the pod's
    name. Google's documentation does not settle that.
    """
    with contextlib.suppress(_ApiError):
        granted = _call("POST", test_url, server, {"permissions": [permission]})
        return (
            None if permission in granted.get("permissions", ()) else f"it lacks the permission {permission}"
        )
    # Many projects leave the Resource Manager API off. Every role that may delete the pod may also read it.
    try:
        _call("GET", pod_url, server)
    except _ApiError as error:
        if error.status in (401, 403) and not error.is_transient:
            return str(error)
    return None


def _call(method: str, address: str, metadata_server: str | None, body: Any = None) -> dict[str, Any]:
    try:
        headers = {"Content-Type": "application/json", **_authorization(metadata_server)}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(address, content, headers, method=method)
        with urllib.request.urlopen(request, timeout=_CALL_SECONDS) as answer:
            return dict(json.load(answer))
    except urllib.error.HTTPError as refusal:
        error = None
        with contextlib.suppress(*FAULTS, AttributeError):  # A proxy's error page is not JSON.
            error = json.load(refusal).get("error")
        raise _ApiError.from_reply(refusal.code, error) from None
    except (*FAULTS, KeyError, TypeError) as fault:
        raise _ApiError(f"Google Cloud did not answer ({fault})", is_transient=True) from None


def _authorization(metadata_server: str | None) -> dict[str, str]:
    if not metadata_server:
        return {}
    try:
        token = json.loads(read_metadata(metadata_server, "service-accounts/default/token"))["access_token"]
    except urllib.error.HTTPError as refusal:
        if refusal.code == 404:
            raise _ApiError("its VMs have no service account", is_transient=False, status=401) from None
        raise
    return {"Authorization": f"Bearer {token}"}
