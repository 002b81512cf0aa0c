"""Read and reorder a pod's queue, and reconstruct it from the records once the pod is lost."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from podctl.notices import notify
from podctl.pods.reference import PodRef
from podctl.pods.registry import recall_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import QueueFacts
from podctl.runs.records import presence
from podctl.runs.records.record import Run, readable_runs
from podctl.runs.records.run_folder import RunFolder, awaited_names
from podctl.runs.records.snapshot import Snapshot, final_snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.attempts import wait_until_stored
from podctl.runs.supervisor.importing import open_sibling
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import Row, poll_runs
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.storage.queue_entries import read_entries
from trainer.spec.storage.store import storage_of


class QueueRow(NamedTuple):
    """`podctl queue --json` prints a list: the run that has the pod, and then those that wait."""

    position: int | None
    """0 for the run that has the pod, and 1 for the next to start. Null for a run that a preemption or a
    lost runner dropped from the queue; `podctl watch` puts it back."""
    run: str
    """The run's name."""
    state: str
    """`running` or `queued`. A run without a position has its state from `status`."""
    queued: float | None = None
    """When the run was queued. Null unless it is waiting in the queue."""
    after: str | None = None
    """The runs whose final weights it starts from, such as the previous stage, separated by commas. Null
    if there are none."""


def may_continue(run: Run) -> bool:
    """Return whether the run is live or recoverable, judging only by its local record."""
    final = final_snapshot(run, run.latest)
    return final is None or (final.is_recoverable and not presence.is_stopped(run))


def known_queue(pod: PodRef, also: Sequence[Run] = ()) -> list[Run]:
    """Return, by rank, the runs that may still be in the queue, and those that they were queued behind.

    Runs that are listed only in the storage's copy of the queue are imported first.
    """
    _import_stored_queue(pod, also)
    on_pod = [run for run in readable_runs() if run.latest.is_on(pod) and may_continue(run)]
    queued = [run for run in on_pod if run.latest.queue]
    behind = {attempt.queue.behind for run in queued for attempt in run.attempts if attempt.queue}
    by_id = {run.id: run for run in [*queued, *(run for run in on_pod if run.name in behind), *also]}
    return sorted(by_id.values(), key=lambda run: run.rank)


def _import_stored_queue(pod: PodRef, also: Sequence[Run]) -> None:
    known = {run.id: run for run in readable_runs()}
    near = [*also, *(run for run in known.values() if run.latest.is_on(pod) and may_continue(run))]
    by_storage = {storage_of(place): run for run in near if (place := run.found_at or run.place)}
    for storage, neighbour in by_storage.items():
        with contextlib.suppress(UserError, OSError):
            for name, (run_id, rank) in read_entries(RunFolder(storage).store, pod.name, notify).items():
                run = known.get(run_id) or open_sibling(neighbour, name)
                if not (run and run.id == run_id and run.latest.queue):
                    continue
                if run_id not in known and run.latest.queue.behind:
                    open_sibling(run, run.latest.queue.behind)
                if rank != run.rank:
                    recording.save_rank(run, rank)


def ask_queue(pod: PodRef) -> QueueFacts:
    """Ask worker 0 for the queue. This does not start a local pod."""
    workers = recall_pod(pod).describe_workers()[:1]
    if not workers:
        return QueueFacts(holder=None, waiting=[])
    with Fleet(workers) as fleet:
        return fleet.call_first(calls.list_queue)


def first_to_follow(runs: Sequence[Run]) -> Run:
    """Choose the run to follow first: one that has left the queue, else the running one, else the next."""
    positions: dict[str, int] = {}
    for pod in {run.latest.pod_ref for run in runs} if len(runs) > 1 else ():
        with contextlib.suppress(UserError):
            facts = ask_queue(pod)
            positions |= {entry["folder"]: index for index, entry in enumerate(facts["waiting"], 1)}
            positions |= {run.folder_on_workers: 0 for run in runs if run.key == facts["holder"]}
    return min(runs, key=lambda run: positions.get(run.folder_on_workers, -1))


def runs_to_recover(run: Run, ended: Snapshot) -> list[Row]:
    """Return `run` and the runs that its end may have interrupted, in the order of their recovery."""
    attempt, rows = run.latest, [(run, ended)]
    others, _ = poll_runs([other for other in known_queue(attempt.pod_ref, [run]) if other.id != run.id])
    for other, seen in others:
        state = final_snapshot(other, other.latest) or seen
        was_preempted_too = ended.state == "preempted" and other.latest.machines == attempt.machines
        is_lost = state.state == "preempted" or (state.is_out_of_reach and not state.has_ended)
        if was_preempted_too and is_lost:
            with Supervisor(other) as supervisor:
                state = supervisor.close_as_preempted(state, ended.cause)
        rows.append((other, state))
    return _in_recovery_order(rows)


def _in_recovery_order(rows: list[Row]) -> list[Row]:
    # A run that had started is recovered first, even if another has been moved to the front.
    return sorted(rows, key=lambda row: (row[1].has_ended and not row[1].has_started, row[0].rank))


def list_queue(pod: PodRef) -> tuple[list[QueueRow], UserError | None]:
    """Return the rows, and the error that kept the pod from answering, if any."""
    facts, problem = QueueFacts(holder=None, waiting=[]), None
    try:
        facts = ask_queue(pod)
    except WorkError as error:
        problem = error
    known = known_queue(pod)
    keys = {run.folder_on_workers: run.key for run in known}
    rows = [QueueRow(0, facts["holder"], "running")] if facts["holder"] else []
    positions = itertools.count(1)
    for entry in facts["waiting"]:
        if (key := keys.get(entry["folder"], entry["run"])) != facts["holder"]:
            after = ", ".join(folder.rpartition("-")[0] for folder in entry["after"]) or None
            rows.append(QueueRow(next(positions), key, "queued", entry["since"], after))
    shown = {row.run for row in rows}
    others, _ = poll_runs([run for run in known if run.key not in shown])
    rows += [
        QueueRow(None, run.key, now.state, None, ", ".join(awaited_names(run)) or None)
        for run, now in _in_recovery_order(others)
        if now.is_recoverable or now.state in ("stalled", "recovering")
    ]
    return rows, problem


def move(runs: Sequence[Run], position: int) -> tuple[list[Run], int]:
    """Move the waiting `runs` to `position`, in their order. Return them, and the first one's position."""
    pod, by_folder = runs[0].latest.pod_ref, {run.folder_on_workers: run for run in runs}
    waiting = ask_queue(pod)["waiting"]
    moving = [by_folder[entry["folder"]] for entry in waiting if entry["folder"] in by_folder]
    if not moving:
        raise RequestError(
            f"{runs[0].key} is not waiting in the queue of {pod.name}.",
            hint=f"See `podctl queue --pod {pod.name}`.",
        )
    others = [entry["rank"] for entry in waiting if entry["folder"] not in by_folder]
    index = min(position - 1, len(others))
    if not others:
        return moving, 1
    low = others[index - 1] if index else others[0] - 1
    high = others[index] if index < len(others) else others[-1] + 1
    with Fleet(recall_pod(pod).workers()[:1]) as fleet:
        for number, run in enumerate(moving, 1):
            rank = low + (high - low) * number / (len(moving) + 1)
            if fleet.call_first(calls.move_in_queue, folder=run.folder_on_workers, rank=rank):
                recording.save_rank(run, rank)
                wait_until_stored(fleet, [run])
    return moving, index + 1
