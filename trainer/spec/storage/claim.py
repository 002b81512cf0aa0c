"""The claim on a run's folder, which says which run and which trainer may save there. See `docs/formats.md`.

Once the folder has a checkpoint, no other run can claim it. Until then, the claim is a lease.
"""

import contextlib
import json
import re
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from trainer.spec.errors import FinalError, RequestError, UserError
from trainer.spec.faults import with_retries
from trainer.spec.storage.lease import LeaseFile
from trainer.spec.storage.record_folder import CLAIM, PODCTL_FILE, RECORD, RUN
from trainer.spec.storage.store import Store
from trainer.spec.stored import parse_versioned

_VERSION = 1
_SECONDS_BETWEEN_RENEWALS = 5
_SECONDS_TO_LAPSE = 30
_STARTING = "starting"  # the holder until the run's trainer has taken over
_OTHER_NAME = "Choose another --name, or resume that run by its folder."
_FIRST_WORKERS_STATE = re.compile(rf"{RECORD}/attempt-(\d+)/worker-0\.state\.json")


class StoredClaim(NamedTuple):
    run: str | None  # the run's id, or None if the trainer runs without podctl
    holder: str | None  # None once the claim is released
    time: float


def owner_of(store: Store) -> str | None:
    """Return the id of the run that owns a folder. An earlier release left no claim, and at most a record."""
    claim = _parse(store.read(CLAIM))
    return claim.run if claim else recorded_run(store)


def recorded_run(store: Store) -> str | None:
    """Return the id in the folder's run record. Every version of the record has it, so none is refused."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return str(json.loads(store.read(RUN) or b"")["id"])
    return None


def claim_if_free(store: Store, run: str) -> bool:
    return not store.steps() and store.swap(CLAIM, None, _encode(run, _STARTING))


def is_free_for(store: Store, run_id: str) -> bool:
    """Return whether a user's program may have this folder.

    Another run keeps its folder while it is going, and for good once anything was saved there.
    """
    claim = _parse(store.read(CLAIM))
    if claim is None or claim.run == run_id:
        return True
    names = [name for name in store.sizes("") if not name.startswith(CLAIM)]
    if not all(map(PODCTL_FILE.fullmatch, names)):
        return False
    states = {int(match[1]): match[0] for match in map(_FIRST_WORKERS_STATE.fullmatch, names) if match}
    if not states:
        return not claim.holder or time.time() - claim.time > _SECONDS_TO_LAPSE
    return bool(json.loads(store.read(states[max(states)]) or b"{}").get("verdict"))


def claim_for(store: Store, run_id: str) -> bool:
    """Claim the folder for a user's program, and return whether that succeeded."""
    before = store.read(CLAIM)
    return is_free_for(store, run_id) and store.swap(CLAIM, before, _encode(run_id, "program"))


def name_taken_error(place: str) -> RequestError:
    return RequestError(f"{place} already holds the checkpoints of a run of this name.", hint=_OTHER_NAME)


class Claim:
    def __init__(self, store: Store, place: str, run: str | None) -> None:
        self._store, self._place, self._run = store, place, run
        self._holder = secrets.token_hex(8)
        self._is_settled = False
        self._lease = LeaseFile(
            store,
            CLAIM,
            lambda: _encode(self._run, self._holder),
            renew_every=_SECONDS_BETWEEN_RENEWALS,
            lapse_after=_SECONDS_TO_LAPSE,
        )

    def take(self, resume: str, has_checkpoints: Callable[[], bool], say: Callable[[str], None]) -> None:
        """`resume` is the trainer's `--resume`. If it is `always` and nothing is saved, claim nothing."""
        with_retries(lambda: self._take(resume, has_checkpoints, say), self._place)

    def _take(self, resume: str, has_checkpoints: Callable[[], bool], say: Callable[[str], None]) -> None:
        is_waiting = False
        while True:
            claim, is_saved = _parse(self._lease.read()), has_checkpoints()
            if is_saved:
                self._run = self._run_to_resume(claim, resume)
            elif resume == "always":
                return
            elif claim and self._is_held_by_another(claim) and not self._lease.has_lapsed(claim.time):
                if not is_waiting:
                    say(f"another run has claimed {self._place}: waiting to see whether it is still going")
                is_waiting = True
                if not self._lease.wait_for_lapse():
                    raise RequestError(f"Another run of this name is using {self._place}.", hint=_OTHER_NAME)
                continue
            if self._lease.take():
                break
        if is_saved:
            self.settle()

    def check(self) -> None:
        """Raise if another trainer has taken over. Call this before each save.

        An unreadable claim passes, which is safe because a save never replaces a complete checkpoint.
        """
        content = None
        with contextlib.suppress(UserError, OSError):
            content = self._store.read(CLAIM)
        claim = _parse(content)
        if claim and claim.holder != self._holder and (claim.run, claim.holder) != (self._run, _STARTING):
            raise FinalError(
                f"Another trainer has taken over {self._place}, so this one saves nothing more there.",
                hint="See whether the run was resumed elsewhere, or another was launched under its name.",
            )

    def settle(self) -> None:
        """Stop renewing the claim, now that a checkpoint keeps other runs out."""
        self._is_settled = True
        self._lease.stop_renewing()

    def give_up(self) -> None:
        """Free the folder if nothing was saved, so that the next run of this name need not wait."""
        if not self._is_settled:
            self._lease.release(_encode(self._run, None))

    def _run_to_resume(self, claim: StoredClaim | None, resume: str) -> str | None:
        owner = owner_of(self._store)
        # A trainer without podctl may resume any run. A podctl run may take over checkpoints that have no
        # owner only if it was told to resume, or if the folder has no claim.
        is_ours = self._run in (None, owner) or (owner is None and (resume == "always" or claim is None))
        if resume == "never" or not is_ours:
            raise name_taken_error(self._place)
        return self._run or owner

    def _is_held_by_another(self, claim: StoredClaim) -> bool:
        is_same_run = self._run is not None and claim.run == self._run
        return claim.holder not in (None, self._holder) and not is_same_run


def _encode(run: str | None, holder: str | None) -> bytes:
    return json.dumps({"version": _VERSION, "run": run, "holder": holder, "time": time.time()}).encode()


def _parse(content: bytes | None) -> StoredClaim | None:
    match parse_versioned(content, _VERSION, f"{CLAIM} in the run's folder"):
        case {"run": str() | None as run, "holder": str() | None as holder, "time": float(written_at)}:
            return StoredClaim(run, holder, written_at)
    return None
