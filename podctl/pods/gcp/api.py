"""What the clients of both TPU APIs share: JSON calls with retries, typed replies, and polling.

The retries do not use tenacity, which would save no code: most of it chooses which errors to retry.
"""

import abc
import functools
import itertools
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import requests
from google.auth.exceptions import RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession
from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from podctl.pods.gcp import gcloud
from podctl.pods.gcp.login import Identity, login_for
from podctl.pods.gcp.refusals import Refused
from podctl.pods.reference import region_of
from trainer.spec.errors import TransientError, UserError, WorkError
from trainer.spec.faults import is_transient

T = TypeVar("T")

UNKNOWN = "UNKNOWN"

_OPERATION_SECONDS = 1800
_OUTAGE_SECONDS = 3600
_CALL_SECONDS = 30
_TRIES = 6
_TRIES_WITH_NO_ANSWER = 3
_MAX_REASON_CHARACTERS = 1000
_NETWORK_HINT = "Check your network, and any proxy."


def open_enum(*names: str) -> BeforeValidator:
    """Map any value outside `names` to `UNKNOWN`. A newer value may arrive as a name or as a number."""
    return BeforeValidator(lambda value: value if value in names else UNKNOWN)


def nested(first: str, *rest: str | int, default: Any) -> Any:
    """Declare a field that lies deeper in the JSON. Its path has snake_case names and list indices."""
    camel = AliasPath(to_camel(first), *(to_camel(step) if isinstance(step, str) else step for step in rest))
    return Field(default, validation_alias=AliasChoices(camel, AliasPath(first, *rest)))


class Message(BaseModel):
    """The base of the models of Google's JSON, which ignore whatever they do not name.

    Google adds fields, enum values and `Any` types without notice, and its generated clients raise on some
    of them, even after a request has taken effect. As in proto3's JSON, a field has a camelCase and a
    snake_case name, and is left out at its default.
    """

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True)


class Entry(Message):
    key: str = ""
    value: str = ""


class Entries(Message):
    items: list[Entry] = Field(default_factory=list)

    @property
    def by_key(self) -> dict[str, str]:
        return {item.key: item.value for item in self.items}


class GuestAttributes(Message):
    """What one VM has published about itself."""

    query_value: Entries = Entries.model_construct()

    @property
    def host_keys(self) -> tuple[str, ...]:
        entries = self.query_value.by_key.items()
        return tuple(sorted(f"{kind} {key}" for kind, key in entries if kind.startswith(("ssh-", "ecdsa-"))))


class Paged(Message):
    next_page_token: str = ""


Reply = TypeVar("Reply", bound=Message)
PagedReply = TypeVar("PagedReply", bound=Paged)


def backoff(longest: float = 10) -> Iterator[None]:
    """Yield forever, sleeping in between for a time that grows from 0.2 s to `longest`."""
    seconds = 0.2
    while True:
        yield
        time.sleep(seconds)
        seconds = min(seconds * 1.3, longest)


def polls(seconds: float, on_timeout: Callable[[], WorkError]) -> Iterator[None]:
    """Yield as `backoff` does. Raise `on_timeout()` after the first iteration that began past `seconds`."""
    deadline = time.monotonic() + seconds
    for _ in backoff():
        is_late = time.monotonic() > deadline
        yield
        if is_late:
            raise on_timeout()


def unless_missing(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except Refused as refusal:
        if refusal.status == 404:
            return None
        raise


def in_region_of(zone: str, subnetwork: str) -> str:
    """Return the path of the subnetwork that has the same name in the region of `zone`."""
    return re.sub(r"\bregions/[^/]+", f"regions/{region_of(zone)}", subnetwork)


def retry_transient(call: Callable[[], T], report: Callable[[str], None]) -> T:
    """Retry `call` after transient errors for up to an hour, because giving up would leave a pod billing."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    for _ in backoff():
        try:
            return call()
        except UserError as error:
            if not is_transient(error) or time.monotonic() > deadline:
                raise
            report(f"{error.message} Trying again.")
    raise AssertionError


class GcpApi(abc.ABC):
    """Calls one service for one project. A call's `action` completes the sentence "Cannot …"."""

    SERVICE: ClassVar[str]
    TITLE: ClassVar[str]

    def __init__(self, project: str) -> None:
        self.project, self.login = project, login_for(f"the project {project}")
        self._session = functools.cache(AuthorizedSession)

    @abc.abstractmethod
    def check_zone(self, zone: str) -> None:
        """Raise if the project cannot use the zone."""

    @property
    def is_google_endpoint(self) -> bool:
        return ".googleapis.com/" in self.url("")

    def url(self, path: str) -> str:
        return f"{gcloud.endpoint(self.SERVICE)}/{path}"

    def call_json(
        self,
        action: str,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        service: str | None = None,
        version: str | None = None,
    ) -> dict[str, Any]:
        url = f"{gcloud.endpoint(service or self.SERVICE, version)}/{path}"

        def attempt(identity: Identity) -> dict[str, Any]:
            for tries in itertools.count(1):
                try:
                    session = self._session(identity)
                    response = session.request(method, url, params=query, json=body, timeout=_CALL_SECONDS)
                    return _parse(action, response)
                except Refused as refusal:
                    if tries >= _TRIES or not refusal.is_transient:
                        raise
                except (requests.RequestException, TransportError, RefreshError) as error:
                    if isinstance(error, RefreshError) and not is_transient(error):
                        raise Refused(action, 401, str(error.args[0])) from None
                    if tries >= _TRIES_WITH_NO_ANSWER:
                        raise (TransientError if is_transient(error) else WorkError)(
                            f"Cannot {action}: Google Cloud did not answer ({type(error).__name__}).",
                            hint=_NETWORK_HINT,
                        ) from None
                time.sleep(random.uniform(0.1, 0.2) * 2**tries)
            raise AssertionError

        return self.login.call(attempt, lambda error: isinstance(error, Refused) and error.is_denial)

    def _call(self, reply: type[Reply], action: str, method: str, path: str, **options: Any) -> Reply:
        """Make the call as `call_json` does, and parse its answer as a `reply`."""
        try:
            return reply.model_validate(self.call_json(action, method, path, **options))
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise WorkError(
                f"Cannot {action}: podctl does not understand `{field}` in {self.TITLE}'s answer.",
                hint="See `podctl pod ls` for what has been done, and upgrade podctl.",
            ) from None

    def _pages(
        self, reply: type[PagedReply], action: str, method: str, path: str, **query: str
    ) -> list[PagedReply]:
        pages = [self._call(reply, action, method, path, query=query)]
        while token := pages[-1].next_page_token:
            pages.append(self._call(reply, action, method, path, query={**query, "pageToken": token}))
        return pages

    def _operation_polls(self, action: str) -> Iterator[None]:
        message = f"{self.TITLE} has not managed to {action} in {_OPERATION_SECONDS // 60} minutes."
        hint = "It goes on trying. See `podctl pod ls`."
        return polls(_OPERATION_SECONDS, lambda: WorkError(message, hint=hint))


def _parse(action: str, response: requests.Response) -> dict[str, Any]:
    try:
        reply = response.json()
    except ValueError:  # It may be an HTML page from a proxy, or from Google's front end.
        reply = None
    if response.ok:
        if not isinstance(reply, dict):
            raise TransientError(
                f"Cannot {action}: the answer is not Google Cloud's JSON.", hint=_NETWORK_HINT
            )
        return reply
    match reply:
        case {"error": {"message": str(reason)} as error}:
            raise Refused(action, response.status_code, reason[:_MAX_REASON_CHARACTERS], _codes(error))
    raise Refused(action, response.status_code, f"HTTP {response.status_code} {response.reason}")


def _codes(error: Mapping[str, Any]) -> list[str]:
    """Return the error's reason codes. Compute Engine has them in `errors`, and newer APIs in `details`."""
    lists = [error[key] for key in ("errors", "details") if isinstance(error.get(key), list)]
    return [str(entry.get("reason")) for entries in lists for entry in entries if isinstance(entry, dict)]
