"""What the clients of both TPU APIs share: typed replies, and polling."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import ValidationError

from podctl.pods.gcp import gcloud
from podctl.pods.gcp.messages import Message
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.rest import Rest
from trainer.spec.errors import UserError, WorkError
from trainer.spec.faults import is_passing

T = TypeVar("T")
Reply = TypeVar("Reply", bound=Message)

_OPERATION_SECONDS = 1800
_OUTAGE_SECONDS = 3600


def pauses(longest: float = 10) -> Iterator[None]:
    """For polling: often at first, and then every `longest` seconds."""
    seconds = 0.2
    while True:
        yield
        time.sleep(seconds)
        seconds = min(seconds * 1.3, longest)


def unless_missing(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except Refused as refusal:
        if refusal.status == 404:
            return None
        raise


def patiently(call: Callable[[], T], report: Callable[[str], None]) -> T:
    """Repeat `call` through passing faults for up to an hour, because giving up would leave a pod billing."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    for _ in pauses():
        try:
            return call()
        except UserError as error:
            if not is_passing(error) or time.monotonic() > deadline:
                raise
            report(f"{error.message} Trying again.")
    raise AssertionError


class GoogleApi:
    SERVICE: ClassVar[str]
    TITLE: ClassVar[str]

    def __init__(self, project: str) -> None:
        self.project, self.rest = project, Rest(project)

    @property
    def is_googles(self) -> bool:
        return ".googleapis.com/" in self.url("")

    def url(self, path: str) -> str:
        return f"{gcloud.endpoint(self.SERVICE)}/{path}"

    def _call(
        self,
        reply: type[Reply],
        action: str,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        version: str | None = None,
    ) -> Reply:
        try:
            answer = self.rest.call(action, method, self.SERVICE, path, query, body, version)
            return reply.model_validate(answer)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise WorkError(
                f"Cannot {action}: podctl does not understand `{field}` in {self.TITLE}'s answer.",
                hint="See `podctl pod ls` for what has been done, and upgrade podctl.",
            ) from None

    def _polls(self, action: str) -> Iterator[None]:
        """For a long-running operation. Raises once that has had its time."""
        deadline = time.monotonic() + _OPERATION_SECONDS
        for _ in pauses():
            yield
            if time.monotonic() > deadline:
                raise WorkError(
                    f"{self.TITLE} has not managed to {action} in {_OPERATION_SECONDS // 60} minutes.",
                    hint="It goes on trying. See `podctl pod ls`.",
                )
