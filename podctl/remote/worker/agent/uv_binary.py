"""Fetch the locked uv for this machine, with nothing but the standard library."""

from __future__ import annotations

import base64
import hashlib
import html
import http.client
import io
import os
import platform
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path
from typing import Any, Mapping

from ..protocol.errors import Refusal
from ..system import disk

INDEX_HINT = (
    "The worker needs a route to a package index, once. Give it one (a NAT or a proxy), "
    "or set UV_DEFAULT_INDEX to a mirror that it can reach."
)
_TIMEOUT_SECONDS = 20


def without_credentials(text: str) -> str:
    return re.sub(r"(://)[^/\s]*@", r"\1", text)


def ensure_uv(package: Mapping[str, Any], folder: Path) -> Path:
    """`package` is uv's own entry in `uv.lock`."""
    binary = folder / f"uv-{package['version']}-{platform.machine()}"
    if binary.exists():
        return binary
    wheel = _wheel_for_this_machine(package)
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    index = index and re.sub(r"^[\w-]+=", "", index)  # uv allows NAME=URL
    try:
        content = _download(_link_on(index, wheel["url"]) if index else wheel["url"])
    except (OSError, ValueError, http.client.HTTPException) as error:
        where = index or package["source"]["registry"]
        message = f"cannot reach the package index {where}: {getattr(error, 'reason', error)}."
        if isinstance(error, urllib.error.HTTPError):
            message = f"cannot fetch uv: the package index {where} answered {error.code} {error.reason}."
        raise Refusal(without_credentials(message), INDEX_HINT) from None
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != wheel["hash"]:
        raise Refusal("the download of uv does not match the lock's hash.", "Check the mirror or proxy.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
        disk.write_atomically(binary, archive.read(member), mode=0o755)
    return binary


def _wheel_for_this_machine(package: Mapping[str, Any]) -> Mapping[str, str]:
    system = {"linux": "manylinux", "darwin": "macosx"}.get(sys.platform)
    for wheel in package["wheels"]:
        if re.search(rf"{system}[\d_]*_{re.escape(platform.machine())}\.", wheel["url"]):
            return wheel
    raise Refusal(
        f"uv has no build for {sys.platform} on {platform.machine()}.", "Workers run Linux on x86-64 or Arm."
    )


def _link_on(index: str, locked_url: str) -> str:
    """The same file's address on a mirror, from the mirror's page for uv (PEP 503)."""
    page, filename = index.rstrip("/") + "/uv/", locked_url.rpartition("/")[2]
    for link in re.findall(r"""href=["']([^"'#]*)""", _download(page).decode(errors="replace")):
        if urllib.parse.unquote(urllib.parse.urlsplit(link).path).endswith(filename):
            return urllib.parse.urljoin(page, html.unescape(link))
    raise ValueError(f"it does not offer {filename}")


def _download(url: str) -> bytes:
    parts = urllib.parse.urlsplit(url)
    request = urllib.request.Request(without_credentials(url))
    if parts.username:
        login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login).decode())
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        return response.read()
