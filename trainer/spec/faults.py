"""Tell transient errors of a bucket or an API from permanent ones, and retry the transient ones.

podctl and the trainer both use this module, so it recognizes errors by their attributes and class names, and
imports no client library. Retries back off exponentially, with jitter. tenacity would save little, since most
of the code classifies errors. Its jitter also draws from the global `random`, which is seeded for transforms.
"""

import contextlib
import errno
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from trainer.spec.errors import FinalError, RequestError, TransientError, summary
from trainer.spec.events import EventWriter, runner_folder

TRANSIENT_STATUSES = (408, 429, *range(500, 600))

# The clients raise subclasses of these for a timeout, a dropped connection or a garbled transfer.
_TRANSIENT_CLASSES = frozenset(
    {
        "ConnectionError",  # Python and requests
        "TimeoutError",  # Python, urllib3 and aiohttp
        "gaierror",  # a failed DNS lookup
        "IncompleteRead",  # http.client
        "ProtocolError",  # urllib3
        "Timeout",  # requests
        "ChunkedEncodingError",
        "ContentDecodingError",
        "TransportError",  # httpx and google-auth
        "ClientConnectionError",  # aiohttp, which gcsfs uses
        "ClientPayloadError",
        "ChecksumError",  # gcsfs
        "DataCorruption",  # google-cloud-storage
    }
)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# TensorStore and ArrayRecord are written in C++, and their errors reach Python as text alone.
_STATUS_IN_TEXT = re.compile(r"\[http_response_code='([45]\d\d)'\]")
_TRANSIENT_TEXT = re.compile(
    r"\[curl_code=|All \d+ retry attempts failed|Retry policy exhausted|\b(UNAVAILABLE|DEADLINE_EXCEEDED)\b"
)

T = TypeVar("T")
# Such a function returns the minimum seconds to wait after an error, or None if a retry cannot help.
PauseFor = Callable[[Exception], float | None]
RETRY_SECONDS = 900
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


def is_transient(fault: BaseException | int) -> bool:
    """Return whether the same call may succeed later. `fault` is an error or an HTTP status.

    The first recognized error in the chain of causes decides, so an unknown wrapper is judged by its cause.

    >>> is_transient(503), is_transient(403), is_transient(TimeoutError()), is_transient(FileNotFoundError())
    (True, False, True, False)
    """
    if isinstance(fault, int):
        return fault in TRANSIENT_STATUSES
    for error in causes(fault):
        if isinstance(error, TransientError | RequestError | FinalError):
            return isinstance(error, TransientError)
        if (status := status_of(error)) is not None:
            return status in TRANSIENT_STATUSES
        if (
            any(kind.__name__ in _TRANSIENT_CLASSES for kind in type(error).__mro__)
            or getattr(error, "errno", None) in _NO_ROUTE
            or getattr(error, "retryable", None) is True  # google-auth, when the token service is down
            or _TRANSIENT_TEXT.search(str(error))
        ):
            return True
    return False


def status_of(error: BaseException) -> int | None:
    """Return the error's own HTTP status, if it has one. Its causes are ignored."""
    in_text = _STATUS_IN_TEXT.search(str(error))
    candidates = (
        getattr(getattr(error, "response", None), "status_code", None),  # requests and httpx
        getattr(error, "status", None),  # aiohttp and urllib
        getattr(error, "code", None),  # google-api-core and gcsfs
        in_text[1] if in_text else None,
    )
    return next((int(text) for text in map(str, candidates) if re.fullmatch(r"[45]\d\d", text)), None)


def causes(fault: BaseException) -> Iterator[BaseException]:
    """Yield the error, and then the errors that led to it."""
    waiting, seen = [fault], set()
    while waiting:
        error = waiting.pop(0)
        if id(error) in seen:
            continue
        seen.add(id(error))
        yield error
        earlier = (
            getattr(error, "cause", None),  # google-api-core's RetryError
            error.__cause__ if error.__suppress_context__ else error.__context__,
            *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
        )
        waiting += [cause for cause in earlier if isinstance(cause, BaseException)]


_log = logging.getLogger(__name__)
_jitter = random.Random()


def pause_if_transient(fault: Exception) -> float | None:
    return 0 if is_transient(fault) else None


def with_retries(
    action: Callable[[], T],
    subject: str,
    pause_for: PauseFor = pause_if_transient,
    *,
    seconds: float | None = None,
) -> T:
    """Retry `action` until it succeeds, raises a permanent error, or `seconds` pass (default: 15 minutes)."""
    backoff = Backoff(subject, pause_for, seconds)
    while True:
        try:
            return action()
        except Exception as fault:
            if (pause := backoff.pause_after(fault)) is None:
                raise
        time.sleep(pause)


class Backoff:
    def __init__(
        self, subject: str, pause_for: PauseFor = pause_if_transient, seconds: float | None = None
    ) -> None:
        self._subject, self._pause_for, self._backoff = subject, pause_for, _FIRST_PAUSE
        self._deadline = time.monotonic() + (RETRY_SECONDS if seconds is None else seconds)

    def pause_after(self, fault: Exception) -> float | None:
        """Return the seconds to wait before the next try, or None to give up."""
        minimum = self._pause_for(fault)
        if minimum is None or time.monotonic() + minimum > self._deadline:
            return None
        # Without jitter, all hosts of a pod would retry at the same moment.
        pause = minimum + self._backoff * _jitter.uniform(0.5, 1)
        self._backoff = min(2 * self._backoff, _LONGEST_PAUSE)
        _log.warning("%s: %s; trying again in %.1f s", self._subject, summary(fault).rstrip("."), pause)
        if folder := runner_folder():  # The runner would otherwise take a long pause for a hang.
            with contextlib.suppress(OSError):
                EventWriter(folder / "events.jsonl").emit("retry", seconds=pause, reason=summary(fault))
        return pause
