"""What a Cloud TPU VM can learn and do by itself. It asks only the addresses that its orders name."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import urllib.error
import urllib.request

from ..system.metadata import FAULTS, read_metadata

_POLL_SECONDS = 2
_CALL_SECONDS = 20
# The metadata key, its value while all is well, and what to call any other.
_NOTICES = (
    ("maintenance-event", "NONE", "a maintenance notice"),
    ("preempted", "FALSE", "a preemption notice"),
)


class Notices:
    """Each is given once, however long it stays up."""

    def __init__(self, server: str) -> None:
        self._server = server
        self.new: list[str] = []
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        seen: dict[str, str] = {}
        while True:
            for key, calm, name in _NOTICES:
                with contextlib.suppress(*FAULTS):
                    value = read_metadata(self._server, key)
                    if value not in (calm, seen.get(key)):
                        self.new.append(name)
                    seen[key] = value
            time.sleep(_POLL_SECONDS)


def delete_pod(addresses: list[str], metadata_server: str | None) -> str | None:
    """As the VM's service account. Returns what went wrong."""
    try:
        headers = {}
        if metadata_server:
            token = json.loads(read_metadata(metadata_server, "service-accounts/default/token"))[
                "access_token"
            ]
            headers["Authorization"] = f"Bearer {token}"
        for address in addresses:
            request = urllib.request.Request(address, headers=headers, method="DELETE")
            urllib.request.urlopen(request, timeout=_CALL_SECONDS).close()
    except (*FAULTS, KeyError) as error:
        return f"the pod cannot delete itself: {error}."
    return None
