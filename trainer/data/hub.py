"""The Hugging Face Hub: resolve a data set to files at one commit, and fetch parts of them."""

import contextlib
import email.utils
import functools
import re
import time
from typing import Any
from urllib.parse import unquote

import httpx2
from huggingface_hub import HfApi, HfFileSystem, errors, hf_hub_url, utils

from trainer.data.retrying import patiently, summary
from trainer.data.storage import HUB_PREFIX, DataFile, remote_file
from trainer.spec.data import Source
from trainer.spec.errors import RequestError, WorkError, suggest
from trainer.spec.origins import TOKEN_HINT

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60


def list_hub_files(source: Source) -> list[DataFile]:
    name = source.label
    try:
        return patiently(lambda: _list_files(source), name, pause_at_start)
    except errors.RevisionNotFoundError:
        raise RequestError(f"The data set {name} has no revision '{source.revision}'.") from None
    except RequestError:
        raise
    except Exception as error:  # `datasets` wraps the HTTP client's errors in several of its own.
        statuses = {cause.response.status_code for cause in _causes(error) if _has_response(cause)}
        if statuses & {401, 403} or any(
            isinstance(e, errors.RepositoryNotFoundError) for e in _causes(error)
        ):
            raise RequestError(
                f"The data set {name} is not on the Hub, or is private or gated.",
                hint=f"Check the name. {TOKEN_HINT}",
            ) from None
        if isinstance(error, ValueError | FileNotFoundError):
            raise RequestError(
                f"The data set {name}: {error}", hint="Check hf, config and data_files in the recipe."
            ) from None
        raise WorkError(
            f"Cannot list the data set {name}: {summary(error)}.", hint="Check that the Hub can be reached."
        ) from error


def _list_files(source: Source) -> list[DataFile]:
    import datasets  # takes seconds, and only one process of a run needs it

    datasets.disable_progress_bars()
    # Both of these call services other than the Hub, which a mirror or a private network lacks.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    name = source.label
    commit = HfApi().dataset_info(name, revision=source.revision, timeout=_TIMEOUT_SECONDS).sha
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


def fetch_range(url: str, start: int, end: int) -> bytes:
    """If the connection is cut, what did arrive is kept: a link that always breaks still gets through."""
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    chunks: list[bytes] = []
    offset = 0
    try:
        with utils.get_session().stream(
            "GET", _address_of(url), headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            response.raise_for_status()
            offset = start if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                chunks.append(chunk[max(start - offset, 0) : end - offset])
                offset += len(chunk)
                if offset > end:
                    break
    except httpx2.TransportError:
        if offset <= start:
            raise
    if offset <= start:
        raise httpx2.ReadError("the answer was empty")
    return b"".join(chunks)


@functools.lru_cache(maxsize=1024)
def _address_of(url: str) -> str:
    """A pinned file's address needs no call to the Hub's API, which has the tighter rate limit."""
    if pinned := re.fullmatch(r"hf://(datasets/)?([^@]+)@([^/]+)/(.+)", url):
        kind = "dataset" if pinned[1] else "model"
        return hf_hub_url(pinned[2], pinned[4], repo_type=kind, revision=unquote(pinned[3]))
    return HfFileSystem().url(url)


def is_absent(fault: Exception) -> bool:
    """Of one file. A mirror's 404 may lack the Hub's own code for that."""
    answers = [cause.response for cause in _causes(fault) if _has_response(cause)]
    return any(
        answer.status_code == httpx2.codes.NOT_FOUND
        and answer.headers.get("X-Error-Code") in (None, "EntryNotFound")
        for answer in answers
    )


def pause_for(fault: Exception) -> float | None:
    for cause in _causes(fault):
        if _has_response(cause):
            is_passing = cause.response.status_code in _PASSING_STATUSES
            return _asked_pause(cause.response.headers) if is_passing else None
        if isinstance(cause, httpx2.TransportError):
            return 0
    return None


def pause_at_start(fault: Exception) -> float | None:
    """A Hub that was never reached is more likely a missing route than a passing fault."""
    never_reached = (
        httpx2.ConnectError,
        httpx2.ConnectTimeout,
        httpx2.ProxyError,
        httpx2.UnsupportedProtocol,
    )
    return None if any(isinstance(cause, never_reached) for cause in _causes(fault)) else pause_for(fault)


def _asked_pause(headers: httpx2.Headers) -> float:
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return int(text)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    limit = utils.parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


def _causes(error: BaseException | None) -> list[Any]:
    return [error, *_causes(error.__cause__ or error.__context__)] if error else []


def _has_response(error: BaseException) -> bool:
    return isinstance(getattr(error, "response", None), httpx2.Response)
