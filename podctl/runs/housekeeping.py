"""`checkpoints`, `rm` and `gc`: find what runs leave behind, and remove just that.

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
from podctl.home import exclusively
from podctl.notices import notify
from podctl.pods.pod import Pod
from podctl.pods.registry import recall_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import Removal as OnWorker
from podctl.remote.worker.system import disk
from podctl.runs.branches import recipe_of
from podctl.runs.jobs.start_checkpoints import unpin
from podctl.runs.records import presence
from podctl.runs.records.record import Run, is_archived, readable_runs
from podctl.runs.records.run_folder import RunFolder, awaited_names
from podctl.runs.supervisor.importing import is_kept_in
from podctl.runs.supervisor.queue import may_go_on
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import look_at, survey
from trainer.spec.errors import RequestError, UserError, WorkError, counted
from trainer.spec.storage.checkpoint_files import STEP_FOLDER, is_checkpoint_file, proof_of_completion
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.pins import PINS, Pin, pins_among
from trainer.spec.storage.queue_entries import entry_name
from trainer.spec.storage.record_folder import CLAIM, OWN_NAME, RECORD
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


class _Here:
    def sizes(self, folder: str) -> dict[str, int]:
        """Return the files' sizes by their paths within the folder."""
        if "://" not in folder:
            return disk.files_below(Path(os.path.expanduser(folder)))
        parent, _, name = folder.rpartition("/")
        return {
            path.removeprefix(f"{name}/"): size for path, size in RunFolder(parent).store.sizes(name).items()
        }

    def remove(self, folder: str, names: Sequence[str]) -> None:
        if "://" not in folder:
            disk.remove_files(Path(os.path.expanduser(folder)), names)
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
    """The files in a run's folder: read here if this machine has it, and otherwise through worker 0."""

    def __init__(self, supervisor: Supervisor) -> None:
        run = self._run = supervisor.run
        folder = supervisor.run_folder()
        self.place = folder.place if folder else str(run.found_at or run.place)
        self.files: _Here | _OnWorker = _Here()
        if not (folder or run.found_at or "://" in self.place or run.latest.pod.startswith("local:")):
            self.files = _OnWorker(supervisor.fleet())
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
        is_of_checkpoint = STEP_FOLDER.fullmatch(step) and is_checkpoint_file(inside)
        return bool(is_of_checkpoint or OWN_NAME.fullmatch(name) or name in (CLAIM, f"{CLAIM}.lock"))


class Removal(NamedTuple):
    what: str
    where: str
    size: int
    others: int  # files there that stay, since podctl did not write them
    carry_out: Callable[[], object]


def of_runs(runs: Sequence[Run], with_checkpoints: bool, stack: contextlib.ExitStack) -> list[Removal]:
    """`stack` keeps the connections that they need."""
    copies = [run for run in runs if is_copy(run)]
    rows, problems = look_at([run for run in runs if run not in copies])
    if problems:
        raise problems[0]
    for run, now in rows:
        if not now.has_ended or presence.watchers_of(run):
            doing = f"is still {now.state}" if not now.has_ended else "is being watched"
            raise RequestError(
                f"{run.key} {doing}, so nothing was deleted.", hint=f"`podctl stop {run.key}` ends it."
            )
    leaving, fleets, removals = {run.name for run, _ in rows}, dict[str, Fleet | None](), list[Removal]()
    for copy in copies if with_checkpoints else ():
        removals += _of_folder(stack.enter_context(Supervisor(copy)), leaving)
    later = [run for run in readable_runs() if leaving & set(awaited_names(run)) and run.name not in leaving]
    for run, now in look_at(later)[0]:
        if not (now.has_ended or now.has_started):  # It has yet to read how that one ended.
            awaited = min(leaving & set(awaited_names(run)))
            raise RequestError(
                f"{run.key} waits to start from {awaited}, so nothing was deleted.",
                hint=f"`podctl stop {run.key}` withdraws it.",
            )
    for run, _ in rows:
        if with_checkpoints and run.place:
            removals += _of_folder(stack.enter_context(Supervisor(run)), leaving)
        for name, fleet in _fleets_of(run, fleets, stack).items():
            removals += _on_workers(run, name, fleet)
        removals.append(_of_record(run))
    return removals


def is_copy(run: Run) -> bool:
    """Whether it was opened by another folder than its own. Removing that leaves the run itself alone."""
    return bool(run.found_at and (stored := run.stored()) and not is_kept_in(stored, run.found_at))


def _of_folder(supervisor: Supervisor, leaving: set[str]) -> Iterator[Removal]:
    stored, run = StoredRun(supervisor), supervisor.run
    if holders := sorted({pin.holder for pin in stored.pins()} - leaving):
        raise RequestError(
            f"{holders[0]} has yet to start from a checkpoint of {run.key}, so nothing was deleted.",
            hint=f"Wait until it has saved one of its own, or remove it: podctl rm {holders[0]}",
        )
    if own := stored.own_files():
        held = (
            "stored record" if run.latest.program else counted(len(list(stored.checkpoints())), "checkpoint")
        )
        yield Removal(f"{run.key}: {held}", stored.place, sum(own.values()), stored.others, stored.remove)


def _of_record(run: Run) -> Removal:
    sizes = disk.files_below(run.folder, with_links=True)
    ours = [size for name, size in sizes.items() if _FILE_OF_RECORD.fullmatch(name)]
    what, others = f"{run.key}: record, logs and metrics", len(sizes) - len(ours)
    return Removal(what, str(run.folder), sum(ours), others, lambda: _forget(run))


def _forget(run: Run) -> None:
    if run.place:
        unpin(() if run.latest.program else recipe_of(run).resolve().recipe.pins(run.name))
        with contextlib.suppress(UserError, OSError):
            if run.latest.queue:
                RunFolder(storage_of(run.place)).store.remove(entry_name(run.latest.pod, run.name))
    with exclusively(run.folder / "start.lock"):
        if (stored := run.stored()) and stored.attempts != run.attempts:
            raise RequestError(f"{run.key} has just been resumed, so its record stays.")
        (run.folder / "run.json").unlink(missing_ok=True)
        disk.remove_files(run.folder, filter(_FILE_OF_RECORD.fullmatch, disk.files_below(run.folder)))
        disk.remove_empty_folders(run.folder)


def _fleets_of(run: Run, by_pod: dict[str, Fleet | None], stack: contextlib.ExitStack) -> dict[str, Fleet]:
    """Connect to each pod that the run has had and that is still there, unless `by_pod` already has it."""
    for attempt in reversed(run.attempts):
        if attempt.pod not in by_pod:
            by_pod[attempt.pod] = None
            with contextlib.suppress(UserError):
                pod = recall_pod(attempt.pod_ref)
                stack.callback(pod.release)
                by_pod[attempt.pod] = stack.enter_context(Fleet(pod.workers()))
    return {attempt.pod: fleet for attempt in run.attempts if (fleet := by_pod[attempt.pod])}


def _on_workers(run: Run, pod: str, fleet: Fleet) -> Iterator[Removal]:
    found = fleet.call(calls.remove_run, folder=run.folder_on_workers, is_dry=True)
    if found.errors:
        notify(f"What {run.key} left on {pod} stays there: {found.describe_errors()}")
    if each := {index: files for index, files in found.values.items() if files}:

        def remove() -> None:
            fleet.call_on(each, calls.remove_run, folder=run.folder_on_workers, is_dry=False).require_all()

        yield _summed(f"{run.key}: files", pod, each, remove)


def _summed(what: str, pod: str, each: Mapping[int, OnWorker], remove: Callable[[], object]) -> Removal:
    path = next(iter(each.values()))["path"]
    shown = f"~/.podctl/{path.rpartition('/.podctl/')[2]}" if "/.podctl/" in path else path
    distinct = {
        (found["path"], 0 if pod.startswith("local:") else index): found for index, found in each.items()
    }
    size = sum(found["size"] for found in distinct.values())
    others = sum(found["others"] for found in distinct.values())
    return Removal(f"{what} on {name_workers(each)} of {pod}", shown, size, others, remove)


def of_pod(pod: Pod, fleet: Fleet) -> list[Removal]:
    """The files of ended runs whose logs this machine has, and bundles and environments that nothing uses."""
    removals: list[Removal] = []
    rows = survey(pod.ref)[0]
    # A waiting run has yet to read the verdicts of these.
    awaited = {name for run in readable_runs() if may_go_on(run) for name in awaited_names(run)}
    for run, now in rows:
        if now.has_ended and not now.is_recoverable and run.name not in awaited:
            with Supervisor(run) as supervisor:
                supervisor.archive(now)
            if is_archived(run.local_folder(run.latest)):
                removals += (each for each in _on_workers(run, pod.name, fleet) if each.size)
    keeping = lock_digests()
    unused = fleet.call(calls.remove_unused, keeping=keeping, only=None, is_dry=True).require_all()
    by_name: dict[str, dict[int, OnWorker]] = {}
    for index, found in unused.items():
        for each in (each for each in found if each["size"]):
            by_name.setdefault(each["path"].rpartition("/")[2], {})[index] = each
    for on_workers in by_name.values():
        paths = [each["path"] for each in on_workers.values()]

        def remove(paths: list[str] = paths) -> None:
            fleet.call(calls.remove_unused, keeping=keeping, only=paths, is_dry=False).require_all()

        removals.append(
            _summed("bundle" if "/bundles/" in paths[0] else "environment", pod.name, on_workers, remove)
        )
    return removals
