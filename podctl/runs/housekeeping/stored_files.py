"""The files in a run's folder: from this machine if it has that folder, and otherwise through worker 0."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.files import removal
from podctl.remote.worker.protocol import calls
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import WorkError
from trainer.spec.storage.checkpoint_files import CHECKPOINT_FILE, STEP_FOLDER, proof_of_completion
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.pins import PINS, Pin, pins_among
from trainer.spec.storage.record_folder import CLAIM, OWN_NAME, RECORD
from trainer.spec.storage.store import storage_of

_REMOVALS_AT_ONCE = 16


class Files(Protocol):
    def sizes(self, folder: str) -> dict[str, int]:
        """By their paths within it."""

    def remove(self, folder: str, names: Sequence[str]) -> None: ...


class _Here:
    def sizes(self, folder: str) -> dict[str, int]:
        if "://" not in folder:
            return removal.files_below(Path(os.path.expanduser(folder)))
        parent, _, name = folder.rpartition("/")
        return {
            path.removeprefix(f"{name}/"): size for path, size in RunFolder(parent).store.sizes(name).items()
        }

    def remove(self, folder: str, names: Sequence[str]) -> None:
        if "://" not in folder:
            removal.remove_files(Path(os.path.expanduser(folder)), names)
            return
        with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as pool:
            list(pool.map(RunFolder(folder).store.remove, names))


class _OnWorker(NamedTuple):
    fleet: Fleet

    def sizes(self, folder: str) -> dict[str, int]:
        return self.fleet.call_on([0], calls.list_files, folder=folder).require_all()[0]

    def remove(self, folder: str, names: Sequence[str]) -> None:
        self.fleet.call_on([0], calls.remove_files, folder=folder, names=list(names)).require_all()


class Checkpoint(NamedTuple):
    """`podctl checkpoints RUN --json` prints a list of the complete checkpoints, oldest first."""

    run: str
    """The run's name."""
    step: int
    """The step that was saved."""
    bytes: int
    """The size of the checkpoint's files."""
    path: str
    """The checkpoint's folder, on a disk or in a bucket."""
    needed_by: list[str]
    """Runs that start from this checkpoint and still need it. Neither retention nor `rm` removes it."""


class StoredRun:
    def __init__(self, supervisor: Supervisor) -> None:
        run = self._run = supervisor.run
        folder = supervisor.watcher.run_folder()
        self.place = folder.place if folder else str(run.found_at or run.place)
        self.files: Files = _Here()
        if not (folder or run.found_at or "://" in self.place or run.latest.pod.startswith("local:")):
            self.files = _OnWorker(supervisor.watcher.connections.fleet())
        self._sizes = self.files.sizes(self.place)
        if self._sizes and not folder and self._owner() not in (None, run.id):
            raise WorkError(f"{self.place} now belongs to another run than {run.key}.")

    @property
    def storage(self) -> str:
        return storage_of(self.place)

    def pins(self) -> list[Pin]:
        """Of the runs that need one of these checkpoints."""
        return pins_among(
            self.place, list(self.files.sizes(f"{self.storage}/{PINS}/{self.place.rpartition('/')[2]}"))
        )

    def checkpoints(self) -> Iterator[Checkpoint]:
        steps = sorted({int(top) for name in self.own_files() if (top := name.partition("/")[0]).isdecimal()})
        steps = [step for step in steps if f"{step}/{proof_of_completion(self.place)}" in self._sizes]
        pins, own = self.pins(), self.own_files()
        for step in steps:
            size = sum(size for name, size in own.items() if name.startswith(f"{step}/"))
            holders = [pin.holder for pin in pins if (pin.step or steps[-1]) == step]
            yield Checkpoint(self._run.key, step, size, f"{self.place}/{step}", sorted(holders))

    def own_files(self) -> dict[str, int]:
        return {name: size for name, size in self._sizes.items() if self._is_own(name)}

    @property
    def others(self) -> int:
        return len(self._sizes) - len(self.own_files())

    def remove(self) -> None:
        """What vouches for a checkpoint goes first, and the record last, so that this can be done again."""
        proof, own = proof_of_completion(self.place), self.own_files()
        rounds: dict[int, list[str]] = {0: [], 1: [], 2: []}
        for name in own:
            rounds[2 if not name[0].isdecimal() else name.partition("/")[2] != proof].append(name)
        for names in rounds.values():
            self.files.remove(self.place, names)

    def _owner(self) -> str | None:
        if isinstance(self.files, _OnWorker):
            return self.files.fleet.call_on(
                [0], calls.claimed_by, path=f"{self.place}/{CLAIM}"
            ).require_all()[0]
        return owner_of(RunFolder(self.place).store)

    def _is_own(self, name: str) -> bool:
        """All that the user's own program wrote is the user's, even if it looks like a checkpoint."""
        step, _, inside = name.partition("/")
        if self._run.latest.program and step != RECORD:
            return False
        is_of_checkpoint = STEP_FOLDER.fullmatch(step) and CHECKPOINT_FILE.fullmatch(inside)
        return bool(is_of_checkpoint or OWN_NAME.fullmatch(name) or name in (CLAIM, f"{CLAIM}.lock"))
