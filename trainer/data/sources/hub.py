"""List and fetch files on the Hugging Face Hub, and tell which of its errors to retry.

`datasets` only lists a data set's files, at one commit, and podctl reads them itself. That is because its
streaming data sets have lost records when resumed from a saved state.

The Hub's resolver allows 3,000 calls in five minutes. It redirects to a signed address on a download server,
which has no such limit, so that address is kept for further ranges of the file.
"""

import contextlib
import email.utils
import re
import threading
import time
from collections.abc import Generator, Iterator
from urllib.parse import unquote

import httpx2
from huggingface_hub import HfApi, HfFileSystem, constants, errors, hf_hub_url, utils

from trainer.data.sources.data_file import HUB_PREFIX, DataFile, remote_file
from trainer.spec.errors import RequestError, WorkError, suggest, summary
from trainer.spec.faults import causes, is_transient, pause_if_transient, with_retries
from trainer.spec.recipe.model_folders import TOKEN_HINT
from trainer.spec.recipe.source import Source

TIMEOUT_SECONDS = 60
_REFUSALS = (401, 403, 404)
_CONNECTION_ERRORS = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.UnsupportedProtocol


def is_at_hub(address: httpx2.URL) -> bool:
    hub = httpx2.URL(constants.ENDPOINT)
    return (address.scheme, address.netloc) == (hub.scheme, hub.netloc)


def is_refused_download(response: httpx2.Response) -> bool:
    """Return whether the download server refused. That says nothing of the file or the user's rights."""
    is_from_hub = is_at_hub(response.url) or "X-Error-Code" in response.headers  # perhaps by way of a mirror
    return response.status_code in _REFUSALS and not is_from_hub


def responses_in(fault: BaseException) -> list[httpx2.Response]:
    responses = (getattr(cause, "response", None) for cause in causes(fault))
    return [response for response in responses if isinstance(response, httpx2.Response)]


def is_absent(fault: Exception) -> bool:
    """Return whether the error means that a file does not exist. A mirror's 404 may lack the Hub's code."""
    return any(
        response.status_code == httpx2.codes.NOT_FOUND
        and response.headers.get("X-Error-Code") in (None, "EntryNotFound")
        and not is_refused_download(response)
        for response in responses_in(fault)
    )


def pause_for(fault: Exception) -> float | None:
    response = next(iter(responses_in(fault)), None)
    if response is None:
        return pause_if_transient(fault)
    return _asked_pause(response.headers) if is_transient(fault) or is_refused_download(response) else None


def pause_at_start(fault: Exception) -> float | None:
    """Do not retry a failure to connect, which at the start more likely means that there is no route."""
    return None if any(isinstance(cause, _CONNECTION_ERRORS) for cause in causes(fault)) else pause_for(fault)


def _asked_pause(headers: httpx2.Headers) -> float:
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return int(text)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    limit = utils.parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


_STREAMED_BLOCK = 1 << 20
_MAX_REDIRECTS = 5

Chunks = Generator[bytes, None, None]


class HubFile:
    """Fetches ranges of one file. All threads of a process share one instance for each file."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._address: httpx2.URL | None = None
        self._resolving, self._lock = threading.Lock(), threading.Lock()
        self._streamers, self._size = 0, 0
        self._paused: list[tuple[int, Chunks]] = []  # open requests, each with its next byte

    def fetch(self, start: int, end: int) -> bytes:
        """Return some bytes from `start` on. A broken transfer keeps what arrived, so retries advance."""
        with self._lock:
            is_streaming = self._streamers > 0
            paused = next((request for request in self._paused if request[0] == start), None)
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
        """Let one request run to the file's end during this block, and serve consecutive fetches from it."""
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
        session, range_header = utils.get_session(), {"Range": f"bytes={start}-{end - 1}"}
        while True:
            with self._resolving:
                was_cached = self._address is not None
                address = self._address = self._address or _resolve(self._url)
            request = session.build_request(
                "GET", address, headers=_headers_for(address) | range_header, timeout=TIMEOUT_SECONDS
            )
            response = session.send(request, stream=True, follow_redirects=True)
            if response.is_success:
                return response
            response.close()
            is_refused = is_refused_download(response)
            with self._resolving:
                if is_refused and self._address is address:
                    self._address = None
            if not (is_refused and was_cached):  # A cached address may just have expired.
                response.raise_for_status()


_files: dict[str, HubFile] = {}


def hub_file(url: str) -> HubFile:
    return _files.setdefault(url, HubFile(url))


def _resolve(url: str) -> httpx2.URL:
    """Find the download address. A range would be bound to its signature, and its server may refuse HEAD."""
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
    token = None if is_at_hub(address) else False  # Send the user's token only to the Hub.
    return utils.build_hf_headers(token=token) | {"Accept-Encoding": "identity"}


def _resolver_address(url: str) -> str:
    """A pinned file's address needs no call to the Hub's API, which has the tighter rate limit."""
    if pinned := re.fullmatch(r"hf://(datasets/)?([^@]+)@([^/]+)/(.+)", url):
        kind = "dataset" if pinned[1] else "model"
        return hf_hub_url(pinned[2], pinned[4], repo_type=kind, revision=unquote(pinned[3]))
    return HfFileSystem().url(url)


def list_hub_files(source: Source) -> list[DataFile]:
    name = source.label
    try:
        return with_retries(lambda: _list_files(source), name, pause_at_start)
    except errors.RevisionNotFoundError:
        raise RequestError(f"The data set {name} has no revision '{source.revision}'.") from None
    except RequestError:
        raise
    except Exception as error:  # `datasets` wraps the HTTP client's errors in several of its own.
        statuses = {response.status_code for response in responses_in(error)}
        if statuses & {401, 403} or any(isinstance(e, errors.RepositoryNotFoundError) for e in causes(error)):
            raise RequestError(
                f"The data set {name} is not on the Hub, or is private or gated.",
                hint=f"Check the name. {TOKEN_HINT}",
            ) from None
        if "scripts are no longer supported" in str(error):  # a plain RuntimeError
            raise RequestError(
                f"The data set {name} is a loading script, which podctl does not run.",
                hint="If the Hub has converted it, set `revision: refs/convert/parquet` and `data_files`. "
                "Or name the files that the script downloads, with `files:`.",
            ) from None
        if isinstance(error, ValueError | FileNotFoundError):
            raise RequestError(
                f"The data set {name}: {error}", hint="Check hf, config and data_files in the recipe."
            ) from None
        raise WorkError(
            f"Cannot list the data set {name}: {summary(error)}.", hint="Check that the Hub can be reached."
        ) from error


def _list_files(source: Source) -> list[DataFile]:
    import datasets  # It takes seconds to import, and only one process of a run needs it.

    datasets.disable_progress_bars()
    # Both of these call services other than the Hub, which a mirror or a private network lacks.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    name = source.label
    commit = HfApi().dataset_info(name, revision=source.revision, timeout=TIMEOUT_SECONDS).sha
    builder = datasets.load_dataset_builder(
        f"{HUB_PREFIX}{name}",
        source.config,
        revision=commit,
        data_files=source.data_files and {source.split: source.data_files},
    )
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    if source.split not in splits:
        raise RequestError(
            f"The data set {name} has no split '{source.split}'.",
            hint=suggest(source.split, splits, "splits"),
        )
    filesystem = HfFileSystem()
    return [remote_file(url, filesystem.size(url)) for url in sorted(set(splits[source.split]))]
