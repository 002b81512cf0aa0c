"""What an error from the Hub or its download servers means: whether to try again, and when."""

import contextlib
import email.utils
import time
from typing import Any

import httpx2
from huggingface_hub import constants, utils

TIMEOUT_SECONDS = 60
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_REFUSALS = (401, 403, 404)


def is_at_hub(address: httpx2.URL) -> bool:
    hub = httpx2.URL(constants.ENDPOINT)
    return (address.scheme, address.netloc) == (hub.scheme, hub.netloc)


def is_refused_download(answer: httpx2.Response) -> bool:
    """The Hub has allowed the download by then, so this says nothing of the file or of the user's rights."""
    is_the_hubs = is_at_hub(answer.url) or "X-Error-Code" in answer.headers  # A mirror may redirect to it.
    return answer.status_code in _REFUSALS and not is_the_hubs


def answers_in(fault: BaseException) -> list[httpx2.Response]:
    return [cause.response for cause in causes(fault) if _has_response(cause)]


def is_absent(fault: Exception) -> bool:
    """Of one file. A mirror's 404 may lack the Hub's own code for that."""
    return any(
        answer.status_code == httpx2.codes.NOT_FOUND
        and answer.headers.get("X-Error-Code") in (None, "EntryNotFound")
        and not is_refused_download(answer)
        for answer in answers_in(fault)
    )


def pause_for(fault: Exception) -> float | None:
    for cause in causes(fault):
        if _has_response(cause):
            is_transient = cause.response.status_code in _TRANSIENT_STATUSES or is_refused_download(
                cause.response
            )
            return _asked_pause(cause.response.headers) if is_transient else None
        if isinstance(cause, httpx2.TransportError):
            return 0
    return None


def pause_at_start(fault: Exception) -> float | None:
    """A Hub that was never reached is more likely a missing route than a transient fault."""
    never_reached = (
        httpx2.ConnectError,
        httpx2.ConnectTimeout,
        httpx2.ProxyError,
        httpx2.UnsupportedProtocol,
    )
    return None if any(isinstance(cause, never_reached) for cause in causes(fault)) else pause_for(fault)


def _asked_pause(headers: httpx2.Headers) -> float:
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return int(text)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    limit = utils.parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


def causes(error: BaseException | None) -> list[Any]:
    return [error, *causes(error.__cause__ or error.__context__)] if error else []


def _has_response(error: BaseException) -> bool:
    return isinstance(getattr(error, "response", None), httpx2.Response)
