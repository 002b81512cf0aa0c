"""Choose the Google identity for a project or a bucket, keep to it, and say when it is a new one."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from podctl.home import home, write_private
from podctl.notices import notify
from podctl.pods.gcp.credentials import Anonymous, Identity, find_identities
from trainer.spec.errors import UserError

T = TypeVar("T")

_choosing = threading.Lock()
_only_identity: list[Identity] = []  # of a destructive command


class Login:
    """Default credentials may be stale, or another account's, while gcloud's login works.

    So each identity is tried in turn, but only until a call is accepted. A later denial is final.
    """

    def __init__(self, place: str) -> None:
        self._place, self.is_chosen = place, False
        self._candidates = _only_identity.copy() or find_identities()

    @property
    def identity(self) -> Identity:
        return self._candidates[0]

    def call(self, attempt: Callable[[Identity], T], is_denial: Callable[[UserError], bool]) -> T:
        denials: list[tuple[Identity, UserError]] = []
        for identity in self._candidates:
            try:
                result = attempt(identity)
            except UserError as error:
                if not is_denial(error):
                    raise
                denials.append((identity, error))
            else:
                self._choose(identity, denials)
                return result
        # A refusal of a known account says more than a missing login does.
        denial = next((each for identity, each in denials if identity.token), denials[0][1])
        if not isinstance(self.identity, Anonymous):
            tried = ", and then as ".join(str(identity) for identity, _ in denials)
            denial.hint = f"{denial.hint or ''} podctl tried as {tried}.".strip()
        raise denial

    def use_for_everything(self) -> None:
        """For a command that deletes: the identity that the user is shown is the only one to act."""
        _only_identity[:] = [self.identity]

    def _choose(self, identity: Identity, denials: list[tuple[Identity, UserError]]) -> None:
        with _choosing:
            if self.is_chosen or isinstance(identity, Anonymous):
                return
            self._candidates, self.is_chosen = [identity], True
        earlier = self._remember(str(identity))
        if denials:
            refused, denial = denials[0]
            notify(f"Using {self._place} as {identity}, and not as {refused}. {denial.message}")
        elif earlier != str(identity):
            notify(f"Using {self._place} as {identity}{f', and no longer as {earlier}' if earlier else ''}.")

    def _remember(self, description: str) -> str | None:
        """Returns the one that the last command used."""
        path, earlier = home() / "identities" / quote(self._place, safe=""), None
        with contextlib.suppress(OSError):
            earlier = path.read_text(encoding="utf-8", errors="replace")
        if earlier != description:
            with contextlib.suppress(OSError):
                write_private(path, description.encode(errors="replace"))
        return earlier


@functools.cache
def login_for(place: str) -> Login:
    """One for the whole command. `place` is such as "the project demo" or "gs://bucket"."""
    return Login(place)
