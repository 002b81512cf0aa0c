"""A Google Cloud VM's own metadata server. Its address always comes from the control node."""

from __future__ import annotations

import http.client
import urllib.request

FAULTS = (OSError, ValueError, http.client.HTTPException)


def read_metadata(server: str, key: str) -> str:
    request = urllib.request.Request(
        f"http://{server}/computeMetadata/v1/instance/{key}", headers={"Metadata-Flavor": "Google"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5) as answer:
        return str(answer.read(1 << 16).decode().strip())
