"""JSON calls to Google Cloud for one project, with deadlines, retries and plain errors.

The retries do not use tenacity, which would save no code: most of it chooses which errors to retry.
"""

import functools
import itertools
import random
import time
from collections.abc import Mapping
from typing import Any

import requests
from google.auth.exceptions import RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession

from podctl.pods.gcp import gcloud
from podctl.pods.gcp.credentials import Identity
from podctl.pods.gcp.login import login_for
from podctl.pods.gcp.refusals import Refused
from trainer.spec.errors import PassingError, UserError, WorkError
from trainer.spec.faults import is_passing

_CALL_SECONDS = 30
_TRIES = 6
_TRIES_WITH_NO_ANSWER = 3
_MAX_REASON_CHARACTERS = 1000
_NETWORK_HINT = "Check your network, and any proxy."


class Rest:
    def __init__(self, project: str) -> None:
        self.login = login_for(f"the project {project}")
        self._session = functools.cache(AuthorizedSession)

    def call(
        self,
        action: str,
        method: str,
        service: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        version: str | None = None,
    ) -> dict[str, Any]:
        """`action` completes the sentence "Cannot …"."""
        url = f"{gcloud.endpoint(service, version)}/{path}"

        def send(identity: Identity) -> requests.Response:
            return self._session(identity).request(
                method, url, params=query, json=body, timeout=_CALL_SECONDS
            )

        def attempt(identity: Identity) -> dict[str, Any]:
            for tries in itertools.count(1):
                try:
                    return _parse(action, send(identity))
                except Refused as refusal:
                    if tries >= _TRIES or not refusal.is_passing:
                        raise
                except (requests.RequestException, TransportError, RefreshError) as error:
                    if isinstance(error, RefreshError) and not is_passing(error):
                        raise Refused(action, 401, str(error.args[0])) from None
                    if tries >= _TRIES_WITH_NO_ANSWER:
                        raise (PassingError if is_passing(error) else WorkError)(
                            f"Cannot {action}: Google Cloud did not answer ({type(error).__name__}).",
                            hint=_NETWORK_HINT,
                        ) from None
                time.sleep(random.uniform(0.1, 0.2) * 2**tries)
            raise AssertionError

        return self.login.call(attempt, _is_denial)


def _is_denial(error: UserError) -> bool:
    return isinstance(error, Refused) and error.status in (401, 403)


def _parse(action: str, response: requests.Response) -> dict[str, Any]:
    try:
        reply = response.json()
    except ValueError:  # Such as the page of a proxy, or of Google's front end.
        reply = None
    if response.ok:
        if not isinstance(reply, dict):
            raise PassingError(f"Cannot {action}: the answer is not Google Cloud's JSON.", hint=_NETWORK_HINT)
        return reply
    match reply:
        case {"error": {"message": str(reason)} as error}:
            raise Refused(action, response.status_code, reason[:_MAX_REASON_CHARACTERS], _codes(error))
    raise Refused(action, response.status_code, f"HTTP {response.status_code} {response.reason}")


def _codes(error: Mapping[str, Any]) -> list[str]:
    """Compute Engine has them in `errors`, and newer APIs in `details`."""
    entries = (
        each for key in ("errors", "details") if isinstance(error.get(key), list) for each in error[key]
    )
    return [str(each.get("reason")) for each in entries if isinstance(each, dict)]
