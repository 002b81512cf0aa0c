"""Which run, and which of its trainers, may save in a run's folder. See `docs/formats.md`.

A checkpoint keeps other runs out for good. Until there is one, the claim is renewed while it is in use.
"""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from trainer.spec.errors import FinalError, RequestError, UserError, refuse_newer
from trainer.spec.retrying import with_retries
from trainer.spec.storage.record_folder import CLAIM, RUN
from trainer.spec.storage.store import Store

_VERSION = 1
_SECONDS_BETWEEN_RENEWALS = 5
SECONDS_TO_LAPSE = 30
_SECONDS_BEYOND_ANY_CLOCK = 600
_POLL_SECONDS = 1
_STARTING = "starting"  # the holder until the run's trainer has taken over
_OTHER_NAME = "Choose another --name, or resume that run by its folder."


class StoredClaim(NamedTuple):
    run: str | None  # its id. The trainer alone has none.
    holder: str | None  # None once it is given up
    time: float


def read_claim(store: Store) -> StoredClaim | None:
    return _parse(store.read(CLAIM))


def owner_of(store: Store) -> str | None:
    """A folder of an earlier release has no claim, and at most a record."""
    if claim := read_claim(store):
        return claim.run
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return str(json.loads(store.read(RUN) or b"")["id"])
    return None


def claim_if_free(store: Store, run: str) -> bool:
    return not store.steps() and store.swap(CLAIM, None, encode_claim(run, _STARTING))


def another_runs(place: str) -> RequestError:
    return RequestError(f"{place} already holds the checkpoints of a run of this name.", hint=_OTHER_NAME)


class Claim:
    def __init__(self, store: Store, place: str, run: str | None) -> None:
        self._store, self._place, self._run = store, place, run
        self._holder = secrets.token_hex(8)
        self._renewing, self._needs_no_renewal = threading.Lock(), threading.Event()

    def take(self, resume: str, has_checkpoints: Callable[[], bool], say: Callable[[str], None]) -> None:
        """`resume` is as the trainer's option. With `always` and no checkpoint, nothing is claimed."""
        with_retries(lambda: self._take(resume, has_checkpoints, say), self._place)

    def _take(self, resume: str, has_checkpoints: Callable[[], bool], say: Callable[[str], None]) -> None:
        first_seen, since = None, time.monotonic()
        while True:
            content = self._store.read(CLAIM)
            claim, is_saved = _parse(content), has_checkpoints()
            if is_saved:
                self._run = self._run_that_goes_on(claim, resume)
            elif resume == "always":
                return
            elif claim and self._may_be_in_use(claim) and time.monotonic() - since < SECONDS_TO_LAPSE:
                if first_seen is None:
                    first_seen = content
                    say(f"another run has claimed {self._place}: waiting to see whether it is still going")
                elif content != first_seen:
                    raise RequestError(f"Another run of this name is using {self._place}.", hint=_OTHER_NAME)
                time.sleep(_POLL_SECONDS)
                continue
            if self._store.swap(CLAIM, content, encode_claim(self._run, self._holder)):
                break
            since = time.monotonic()
        if is_saved:
            self.settle()
        else:
            threading.Thread(target=self._renew, name="claim", daemon=True).start()

    def check(self) -> None:
        """Before each save. A claim that cannot be read stops none: no save replaces a finished one."""
        content = None
        with contextlib.suppress(UserError, OSError):
            content = self._store.read(CLAIM)
        claim = _parse(content)
        if claim and claim.holder != self._holder and claim[:2] != (self._run, _STARTING):
            raise FinalError(
                f"Another trainer has taken over {self._place}, so this one saves nothing more there.",
                hint="See whether the run was resumed elsewhere, or another was launched under its name.",
            )

    def settle(self) -> None:
        """Once there is a checkpoint."""
        self._needs_no_renewal.set()

    def give_up(self) -> None:
        """With nothing saved, so that the next run of this name need not wait."""
        if not self._needs_no_renewal.is_set():
            self._needs_no_renewal.set()
            self._rewrite(None)

    def _run_that_goes_on(self, claim: StoredClaim | None, resume: str) -> str | None:
        owner = owner_of(self._store)
        # Without podctl, whoever asks to resume may. podctl takes up such a run only by its checkpoints.
        is_ours = self._run in (None, owner) or (owner is None and (resume == "always" or claim is None))
        if resume == "never" or not is_ours:
            raise another_runs(self._place)
        return self._run or owner

    def _may_be_in_use(self, claim: StoredClaim) -> bool:
        is_own = claim.holder == self._holder or (self._run is not None and claim.run == self._run)
        return bool(claim.holder) and not is_own and time.time() - claim.time < _SECONDS_BEYOND_ANY_CLOCK

    def _renew(self) -> None:
        while not self._needs_no_renewal.wait(_SECONDS_BETWEEN_RENEWALS):
            self._rewrite(self._holder)

    def _rewrite(self, holder: str | None) -> None:
        with self._renewing, contextlib.suppress(UserError, OSError):
            claim = _parse(content := self._store.read(CLAIM))
            if claim and claim.holder == self._holder:
                self._store.swap(CLAIM, content, encode_claim(self._run, holder))


def encode_claim(run: str | None, holder: str | None) -> bytes:
    return json.dumps({"version": _VERSION, "run": run, "holder": holder, "time": time.time()}).encode()


def _parse(content: bytes | None) -> StoredClaim | None:
    refuse_newer(content, _VERSION, f"{CLAIM} in the run's folder")
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(content or b""):
            case {"run": str() | None as run, "holder": str() | None as holder, "time": float(when)}:
                return StoredClaim(run, holder, when)
    return None
