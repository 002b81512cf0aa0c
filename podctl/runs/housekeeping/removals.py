"""What `rm` and `gc` would delete. Nothing is touched until a `Removal` is carried out."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from podctl.deploy.environment import lock_digests
from podctl.notices import notify
from podctl.pods.pod import Pod
from podctl.pods.registry import recall_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import Removal as OnWorker
from podctl.runs.branches import recipe_of
from podctl.runs.housekeeping.stored_files import StoredRun
from podctl.runs.jobs.pinning import unpin
from podctl.runs.records import presence
from podctl.runs.records.archive_marks import is_archived
from podctl.runs.records.places import awaited_names
from podctl.runs.records.record import Run, readable_runs
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor import forgetting
from podctl.runs.supervisor.importing import is_kept_in
from podctl.runs.supervisor.queue import may_go_on
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import look_at, survey
from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage.queue_entries import entry_name
from trainer.spec.storage.store import storage_of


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
    leaving, fleets, removals = {run.name for run, _ in rows}, _Fleets(stack), list[Removal]()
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
        for name, fleet in fleets.of(run).items():
            removals += _on_workers(run, name, fleet)
        size, others = forgetting.record_size(run)
        forget = functools.partial(_forget, run)
        removals.append(
            Removal(f"{run.key}: record, logs and metrics", str(run.folder), size, others, forget)
        )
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
        count = len(list(stored.checkpoints()))
        held = "stored record" if run.latest.program else f"{count} checkpoint{'s' * (count != 1)}"
        what = f"{run.key}: {held}"
        yield Removal(what, stored.place, sum(own.values()), stored.others, stored.remove)


def _forget(run: Run) -> None:
    if run.place:
        unpin(() if run.latest.program else recipe_of(run).resolve().recipe.pins(run.name))
        with contextlib.suppress(UserError, OSError):
            if run.latest.queue:
                RunFolder(storage_of(run.place)).store.remove(entry_name(run.latest.pod, run.name))
    forgetting.forget(run)


class _Fleets:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._by_pod: dict[str, Fleet | None] = {}

    def of(self, run: Run) -> dict[str, Fleet]:
        """For each pod that it has run on, and that is still there."""
        for attempt in reversed(run.attempts):
            if attempt.pod not in self._by_pod:
                self._by_pod[attempt.pod] = None
                with contextlib.suppress(UserError):
                    pod = recall_pod(attempt.pod_ref)
                    self._stack.callback(pod.release)
                    self._by_pod[attempt.pod] = self._stack.enter_context(Fleet(pod.workers()))
        return {each.pod: fleet for each in run.attempts if (fleet := self._by_pod[each.pod])}


def _on_workers(run: Run, pod: str, fleet: Fleet) -> Iterator[Removal]:
    found = fleet.call(calls.remove_run, folder=run.folder_on_workers, is_dry=True)
    if found.errors:
        notify(f"What {run.key} left on {pod} stays there: {found.describe_errors()}")
    if each := {index: removal for index, removal in found.values.items() if removal}:

        def remove() -> None:
            fleet.call_on(each, calls.remove_run, folder=run.folder_on_workers, is_dry=False).require_all()

        yield _summed(f"{run.key}: files", pod, each, remove)


def _summed(what: str, pod: str, each: Mapping[int, OnWorker], remove: Callable[[], object]) -> Removal:
    path = next(iter(each.values()))["path"]
    shown = f"~/.podctl/{path.rpartition('/.podctl/')[2]}" if "/.podctl/" in path else path
    distinct = {
        (found["path"], 0 if pod.startswith("local:") else index): found for index, found in each.items()
    }
    size, others = (
        sum(found["size"] for found in distinct.values()),
        sum(found["others"] for found in distinct.values()),
    )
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
                supervisor.archive.complete(now)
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
