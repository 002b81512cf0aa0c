"""Fetch parts of a file on the Hub, with few calls to its resolver, which allows 3,000 in five minutes.

The resolver redirects to a signed address on a download server, which has no such limit.
"""

import contextlib
import re
import threading
from collections.abc import Generator, Iterator
from urllib.parse import unquote

import httpx2
from huggingface_hub import HfFileSystem, hf_hub_url, utils

from trainer.data.sources.hub.errors import TIMEOUT_SECONDS, is_at_hub, is_refused_download

_STREAMED_BLOCK = 1 << 20
_MAX_REDIRECTS = 5

Chunks = Generator[bytes, None, None]


class HubFile:
    """One for each file in a process, for all its threads."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._address: httpx2.URL | None = None
        self._resolving, self._lock = threading.Lock(), threading.Lock()
        self._streamers, self._size = 0, 0
        self._paused: list[tuple[int, Chunks]] = []  # open requests, each with its next byte

    def fetch(self, start: int, end: int) -> bytes:
        """Some bytes from `start` on. What arrived before a cut is kept, so that a bad link gets through."""
        with self._lock:
            is_streaming = self._streamers > 0
            paused = next((each for each in self._paused if each[0] == start), None)
            if paused:
                self._paused.remove(paused)
        chunks = paused[1] if paused else self._chunks(start, self._size if is_streaming else end)
        parts, count = [], 0
        try:
            for chunk in chunks:
                parts.append(chunk)
                count += len(chunk)
                if is_streaming and count >= _STREAMED_BLOCK:
                    self._pause(start + count, chunks)
                    break
        except httpx2.TransportError:
            if not count:
                raise
        if not count:
            raise httpx2.ReadError("the answer was empty")
        return b"".join(parts)

    @contextlib.contextmanager
    def streaming(self, size: int) -> Iterator[None]:
        """Meanwhile a request runs to the file's end, and the fetch of the next bytes goes on with it."""
        with self._lock:
            self._streamers, self._size = self._streamers + 1, size
        try:
            yield
        finally:
            with self._lock:
                self._streamers -= 1
                # A server hangs up on a request that is read at the pace of training.
                while self._paused and not self._streamers:
                    self._paused.pop()[1].close()

    def _pause(self, offset: int, chunks: Chunks) -> None:
        with self._lock:
            if self._streamers:
                self._paused.append((offset, chunks))
            else:
                chunks.close()

    def _chunks(self, start: int, end: int) -> Chunks:
        with contextlib.closing(self._request(start, end)) as response:
            offset = start if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                yield chunk[max(start - offset, 0) : end - offset]
                offset += len(chunk)
                if offset > end:
                    return

    def _request(self, start: int, end: int) -> httpx2.Response:
        session, wanted = utils.get_session(), {"Range": f"bytes={start}-{end - 1}"}
        while True:
            with self._resolving:
                was_kept = self._address is not None
                address = self._address = self._address or _resolve(self._url)
            request = session.build_request(
                "GET", address, headers=_headers_for(address) | wanted, timeout=TIMEOUT_SECONDS
            )
            response = session.send(request, stream=True, follow_redirects=True)
            if response.is_success:
                return response
            response.close()
            is_refused = is_refused_download(response)
            with self._resolving:
                if is_refused and self._address is address:
                    self._address = None
            if not (is_refused and was_kept):  # That a signature expires is no fault.
                response.raise_for_status()


_files: dict[str, HubFile] = {}


def hub_file(url: str) -> HubFile:
    return _files.setdefault(url, HubFile(url))


def _resolve(url: str) -> httpx2.URL:
    """Without a range, which the signature would be bound to. A download server may refuse HEAD."""
    address = httpx2.URL(_resolver_address(url))
    for _ in range(_MAX_REDIRECTS):
        response = utils.get_session().head(
            address, headers=_headers_for(address), timeout=TIMEOUT_SECONDS, follow_redirects=False
        )
        if not response.has_redirect_location:
            response.raise_for_status()
            break
        address = address.join(response.headers["Location"])
        if not is_at_hub(address):
            break
    return address


def _headers_for(address: httpx2.URL) -> dict[str, str]:
    """The token goes to the Hub alone."""
    return utils.build_hf_headers(token=None if is_at_hub(address) else False) | {
        "Accept-Encoding": "identity"
    }


def _resolver_address(url: str) -> str:
    """A pinned file's address needs no call to the Hub's API, which has the tighter rate limit."""
    if pinned := re.fullmatch(r"hf://(datasets/)?([^@]+)@([^/]+)/(.+)", url):
        kind = "dataset" if pinned[1] else "model"
        return hf_hub_url(pinned[2], pinned[4], repo_type=kind, revision=unquote(pinned[3]))
    return HfFileSystem().url(url)
