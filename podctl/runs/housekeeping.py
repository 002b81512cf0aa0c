"""`checkpoints`, `rm` and `gc`: find the files that podctl wrote for runs, and remove only those.

Nothing is touched until a `Removal` is carried out.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from podctl.deploy.environment import lock_digests
from podctl.home import file_lock
from podctl.notices import notify
from podctl.pods.pod import Pod
from podctl.pods.registry import recall_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import Removal as WorkerRemoval
from podctl.remote.worker.system import disk
from podctl.runs.branches import recipe_of
from podctl.runs.jobs.start_checkpoints import remove_reachable_pins
from podctl.runs.records import presence
from podctl.runs.records.record import Run, is_archived, readable_runs
from podctl.runs.records.run_folder import RunFolder, awaited_names
from podctl.runs.supervisor.importing import is_own_folder
from podctl.runs.supervisor.queue import may_continue
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import poll_runs, survey
from trainer.spec.errors import RequestError, UserError, WorkError, counted
from trainer.spec.storage.checkpoint_files import (
    FROZEN,
    FROZEN_FOLDER,
    STEP_FOLDER,
    completion_marker,
    is_checkpoint_file,
)
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.pins import PINS, Pin, pins_among
from trainer.spec.storage.queue_entries import entry_name
from trainer.spec.storage.record_folder import CLAIM, PODCTL_FILE, RECORD
from trainer.spec.storage.store import storage_of

_REMOVALS_AT_ONCE = 16
_FILE_OF_RECORD = re.compile(
    r"""
    (run|run\.copy|hooks)\.json | (start|acting)\.lock | stop-\d+ | watch\.log | watchers/[0-9a-f]+
    | bundles/[0-9a-f]+\.zip | scores/\d+-\d+\.json
    | attempt-\d+/(
        (seen|final|blueprint)\.json | archived | imported | rank | worker-\d+\.(log(\.\d+)?|events\.jsonl)
    )
    """,
    re.VERBOSE,
)


class _DirectFiles:
    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of each file, by its path within the folder."""
        if "://" not in folder:
            return disk.files_below(Path(os.path.expanduser(folder)))
        parent, _, name = folder.rpartition("/")
        sizes = RunFolder(parent).store.sizes(name)
        return {path.removeprefix(f"{name}/"): size for path, size in sizes.items()}

    def remove(self, folder: str, names: Sequence[str]) -> None:
        if "://" not in folder:
            disk.remove_files(Path(os.path.expanduser(folder)), names)
            return
        with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as pool:
            list(pool.map(RunFolder(folder).store.remove, names))


class _WorkerFiles(NamedTuple):
    fleet: Fleet

    def sizes(self, folder: str) -> dict[str, int]:
        return self.fleet.call_first(calls.list_files, folder=folder)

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
    frozen_bytes: int
    """The size of the folder `frozen` beside it, which all of the run's checkpoints share. It has the weights
    that are not trained: LoRA's base, a reference model and a reward model."""
    path: str
    """The checkpoint's folder, on a disk or in a bucket."""
    needed_by: list[str]
    """Runs that start from this checkpoint and still need it. Neither retention nor `rm` removes it."""


class StoredRun:
    """The files in a run's folder. They are read directly if possible, and otherwise through worker 0."""

    def __init__(self, supervisor: Supervisor) -> None:
        run = self._run = supervisor.run
        folder = supervisor.run_folder()
        self.place = folder.place if folder else str(run.found_at or run.place)
        self.files: _DirectFiles | _WorkerFiles = _DirectFiles()
        if not (folder or run.found_at or "://" in self.place or run.latest.pod.startswith("local:")):
            self.files = _WorkerFiles(supervisor.fleet())
        self._sizes = self.files.sizes(self.place)
        if self._sizes and not folder and self._owner() not in (None, run.id):
            raise WorkError(f"{self.place} now belongs to another run than {run.key}.")

    def pins(self) -> list[Pin]:
        folder = f"{storage_of(self.place)}/{PINS}/{self.place.rpartition('/')[2]}"
        return pins_among(self.place, list(self.files.sizes(folder)))

    def checkpoints(self) -> Iterator[Checkpoint]:
        steps = sorted({int(top) for name in self.own_files() if (top := name.partition("/")[0]).isdecimal()})
        steps = [step for step in steps if f"{step}/{completion_marker(self.place)}" in self._sizes]
        pins, sizes = self.pins(), self.own_files()

        def size_of(folder: int | str) -> int:
            return sum(size for name, size in sizes.items() if name.startswith(f"{folder}/"))

        for step in steps:
            holders = [pin.holder for pin in pins if (pin.step or steps[-1]) == step]
            path = f"{self.place}/{step}"
            yield Checkpoint(self._run.key, step, size_of(step), size_of(FROZEN), path, sorted(holders))

    def own_files(self) -> dict[str, int]:
        return {name: size for name, size in self._sizes.items() if self._is_own(name)}

    @property
    def others(self) -> int:
        return len(self._sizes) - len(self.own_files())

    def remove(self) -> None:
        """Remove completion markers first and the record last, so that this is safe to interrupt."""
        proof, names = completion_marker(self.place), self.own_files()
        saved = set(filter(_is_saved_file, names))
        markers = {name for name in saved if name[0].isdecimal() and name.partition("/")[2] == proof}
        for group in (markers, saved - markers, names.keys() - saved):
            self.files.remove(self.place, sorted(group))

    def _owner(self) -> str | None:
        if isinstance(self.files, _WorkerFiles):
            return self.files.fleet.call_first(calls.claimed_by, path=f"{self.place}/{CLAIM}")
        return owner_of(RunFolder(self.place).store)

    def _is_own(self, name: str) -> bool:
        """Return whether podctl wrote the file. A user's program may write files like a checkpoint's."""
        if self._run.latest.program and name.partition("/")[0] != RECORD:
            return False
        return bool(_is_saved_file(name) or PODCTL_FILE.fullmatch(name) or name in (CLAIM, f"{CLAIM}.lock"))


def _is_saved_file(name: str) -> bool:
    """Say whether this path in a run's folder belongs to a checkpoint or to the frozen weights."""
    folder, _, inside = name.partition("/")
    return bool(STEP_FOLDER.fullmatch(folder) or FROZEN_FOLDER.fullmatch(folder)) and is_checkpoint_file(
        inside
    )


class Removal(NamedTuple):
    what: str
    where: str
    size: int
    others: int  # the number of files there that stay, since podctl did not write them
    carry_out: Callable[[], object]


def plan_rm(runs: Sequence[Run], with_checkpoints: bool, stack: contextlib.ExitStack) -> list[Removal]:
    """Plan `podctl rm`. `stack` keeps open the connections that the removals need."""
    copies = [run for run in runs if is_copy(run)]
    rows, problems = poll_runs([run for run in runs if run not in copies])
    if problems:
        raise problems[0]
    for run, now in rows:
        if not now.has_ended or presence.watchers_of(run):
            doing = f"is still {now.state}" if not now.has_ended else "is being watched"
            raise RequestError(
                f"{run.key} {doing}, so nothing was deleted.", hint=f"`podctl stop {run.key}` ends it."
            )
    leaving = {run.name for run, _ in rows}
    fleets: dict[str, Fleet | None] = {}
    removals: list[Removal] = []
    for copy in copies if with_checkpoints else ():
        removals += _folder_removals(stack.enter_context(Supervisor(copy)), leaving)
    later = [run for run in readable_runs() if leaving & set(awaited_names(run)) and run.name not in leaving]
    for run, now in poll_runs(later)[0]:
        if not (now.has_ended or now.has_started):  # It has yet to read how the awaited run ended.
            awaited = min(leaving & set(awaited_names(run)))
            raise RequestError(
                f"{run.key} waits to start from {awaited}, so nothing was deleted.",
                hint=f"`podctl stop {run.key}` withdraws it.",
            )
    for run, _ in rows:
        if with_checkpoints and run.place:
            removals += _folder_removals(stack.enter_context(Supervisor(run)), leaving)
        for name, fleet in _fleets_of(run, fleets, stack).items():
            removals += _worker_removals(run, name, fleet)
        removals.append(_record_removal(run))
    return removals


def is_copy(run: Run) -> bool:
    """Return whether the run was opened from a copy of its folder. Removing a copy leaves the run alone."""
    return bool(run.found_at and (stored := run.stored()) and not is_own_folder(stored, run.found_at))


def _folder_removals(supervisor: Supervisor, leaving: set[str]) -> Iterator[Removal]:
    stored, run = StoredRun(supervisor), supervisor.run
    if holders := sorted({pin.holder for pin in stored.pins()} - leaving):
        raise RequestError(
            f"{holders[0]} has yet to start from a checkpoint of {run.key}, so nothing was deleted.",
            hint=f"Wait until it has saved one of its own, or remove it: podctl rm {holders[0]}",
        )
    if sizes := stored.own_files():
        held = (
            "stored record" if run.latest.program else counted(len(list(stored.checkpoints())), "checkpoint")
        )
        yield Removal(f"{run.key}: {held}", stored.place, sum(sizes.values()), stored.others, stored.remove)


def _record_removal(run: Run) -> Removal:
    sizes = disk.files_below(run.folder, with_links=True)
    ours = [size for name, size in sizes.items() if _FILE_OF_RECORD.fullmatch(name)]
    what, others = f"{run.key}: record, logs and metrics", len(sizes) - len(ours)
    return Removal(what, str(run.folder), sum(ours), others, lambda: _forget(run))


def _forget(run: Run) -> None:
    if run.place:
        remove_reachable_pins(() if run.latest.program else recipe_of(run).resolve().recipe.pins(run.name))
        with contextlib.suppress(UserError, OSError):
            if run.latest.queue:
                RunFolder(storage_of(run.place)).store.remove(entry_name(run.latest.pod, run.name))
    with file_lock(run.folder / "start.lock"):
        if (stored := run.stored()) and stored.attempts != run.attempts:
            raise RequestError(f"{run.key} has just been resumed, so its record stays.")
        (run.folder / "run.json").unlink(missing_ok=True)
        disk.remove_files(run.folder, filter(_FILE_OF_RECORD.fullmatch, disk.files_below(run.folder)))
        disk.remove_empty_folders(run.folder)


def _fleets_of(run: Run, by_pod: dict[str, Fleet | None], stack: contextlib.ExitStack) -> dict[str, Fleet]:
    """Connect to each pod that the run has used and that still exists. `by_pod` caches the connections."""
    for attempt in reversed(run.attempts):
        if attempt.pod not in by_pod:
            by_pod[attempt.pod] = None
            with contextlib.suppress(UserError):
                pod = recall_pod(attempt.pod_ref)
                stack.callback(pod.release)
                by_pod[attempt.pod] = stack.enter_context(Fleet(pod.workers()))
    return {attempt.pod: fleet for attempt in run.attempts if (fleet := by_pod[attempt.pod])}


def _worker_removals(run: Run, pod: str, fleet: Fleet) -> Iterator[Removal]:
    listed = fleet.call(calls.remove_run, folder=run.folder_on_workers, is_dry=True)
    if listed.errors:
        notify(f"What {run.key} left on {pod} stays there: {listed.describe_errors()}")
    if files := {index: entry for index, entry in listed.values.items() if entry}:

        def remove() -> None:
            fleet.call_on(files, calls.remove_run, folder=run.folder_on_workers, is_dry=False).require_all()

        yield _merged(f"{run.key}: files", pod, files, remove)


def _merged(what: str, pod: str, files: Mapping[int, WorkerRemoval], remove: Callable[[], object]) -> Removal:
    path = next(iter(files.values()))["path"]
    shown = f"~/.podctl/{path.rpartition('/.podctl/')[2]}" if "/.podctl/" in path else path
    is_local = pod.startswith("local:")  # Its workers share one disk.
    distinct = {(entry["path"], 0 if is_local else index): entry for index, entry in files.items()}
    size = sum(entry["size"] for entry in distinct.values())
    others = sum(entry["others"] for entry in distinct.values())
    return Removal(f"{what} on {name_workers(files)} of {pod}", shown, size, others, remove)


def plan_gc(pod: Pod, fleet: Fleet) -> list[Removal]:
    """Plan `podctl gc`: ended runs whose logs are archived here, and unused bundles and environments."""
    removals: list[Removal] = []
    rows = survey(pod.ref)[0]
    # A waiting run has yet to read the verdicts of the runs that it waits for.
    awaited = {name for run in readable_runs() if may_continue(run) for name in awaited_names(run)}
    for run, now in rows:
        if now.has_ended and not now.is_recoverable and run.name not in awaited:
            with Supervisor(run) as supervisor:
                supervisor.archive(now)
            if is_archived(run.local_folder(run.latest)):
                removals += (removal for removal in _worker_removals(run, pod.name, fleet) if removal.size)
    keeping = lock_digests()
    unused = fleet.call(calls.remove_unused, keeping=keeping, only=None, is_dry=True).require_all()
    by_name: dict[str, dict[int, WorkerRemoval]] = {}
    for index, entries in unused.items():
        for entry in (entry for entry in entries if entry["size"]):
            by_name.setdefault(entry["path"].rpartition("/")[2], {})[index] = entry
    for on_workers in by_name.values():
        paths = [entry["path"] for entry in on_workers.values()]

        def remove(paths: list[str] = paths) -> None:
            fleet.call(calls.remove_unused, keeping=keeping, only=paths, is_dry=False).require_all()

        what = "bundle" if "/bundles/" in paths[0] else "environment"
        removals.append(_merged(what, pod.name, on_workers, remove))
    return removals
