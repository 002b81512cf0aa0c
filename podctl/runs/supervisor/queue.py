"""A pod's queue, as the pod has it, and as it is known once the pod is lost."""

import contextlib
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
from podctl.runs.supervisor.importing import open_beside
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import Row, look_at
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


def may_go_on(run: Run) -> bool:
    """By its record alone."""
    final = final_snapshot(run, run.latest)
    return final is None or (final.is_recoverable and not presence.is_stopped(run))


def known_queue(pod: PodRef, also: Sequence[Run] = ()) -> list[Run]:
    """By rank: the runs that may still be in the queue, and those that they were queued behind.

    Runs that only the queue's copy beside the checkpoints knows are opened on this machine.
    """
    _take_in_stored(pod, also)
    on_pod = [run for run in readable_runs() if run.latest.is_on(pod) and may_go_on(run)]
    queued = [run for run in on_pod if run.latest.queue]
    behind = {attempt.queue.behind for run in queued for attempt in run.attempts if attempt.queue}
    found = {run.id: run for run in [*queued, *(run for run in on_pod if run.name in behind), *also]}
    return sorted(found.values(), key=lambda run: run.rank)


def _take_in_stored(pod: PodRef, also: Sequence[Run]) -> None:
    known = {run.id: run for run in readable_runs()}
    near = [*also, *(run for run in known.values() if run.latest.is_on(pod) and may_go_on(run))]
    by_storage = {storage_of(place): run for run in near if (place := run.found_at or run.place)}
    for storage, neighbour in by_storage.items():
        with contextlib.suppress(UserError, OSError):
            for name, (run_id, rank) in read_entries(RunFolder(storage).store, pod.name, notify).items():
                run = known.get(run_id) or open_beside(neighbour, name)
                if not (run and run.id == run_id and run.latest.queue):
                    continue
                if run_id not in known and run.latest.queue.behind:
                    open_beside(run, run.latest.queue.behind)
                if rank != run.rank:
                    recording.save_rank(run, rank)


def ask_queue(pod: PodRef) -> QueueFacts:
    """Starts no local pod."""
    workers = recall_pod(pod).describe_workers()[:1]
    if not workers:
        return QueueFacts(holder=None, waiting=[])
    with Fleet(workers) as fleet:
        return fleet.call(calls.list_queue).require_all()[0]


def foremost(runs: Sequence[Run]) -> Run:
    """The one to watch first: one that has left its queue, then one that has its pod, then the next."""
    positions: dict[str, int] = {}
    for pod in {run.latest.pod_ref for run in runs} if runs[1:] else ():
        with contextlib.suppress(UserError):
            facts = ask_queue(pod)
            positions |= {each["folder"]: index for index, each in enumerate(facts["waiting"], 1)}
            positions |= {run.folder_on_workers: 0 for run in runs if run.key == facts["holder"]}
    return min(runs, key=lambda run: positions.get(run.folder_on_workers, -1))


def queue_after(run: Run, ended: Snapshot) -> list[Row]:
    """`run`, and those that its end may have interrupted, in the order in which they come back."""
    attempt, rows = run.latest, [(run, ended)]
    others, _ = look_at([each for each in known_queue(attempt.pod_ref, [run]) if each.id != run.id])
    for each, seen in others:
        state = final_snapshot(each, each.latest) or seen
        has_same_fate = ended.state == "preempted" and each.latest.machines == attempt.machines
        is_lost = state.state == "preempted" or (state.is_out_of_reach and not state.has_ended)
        if has_same_fate and is_lost:
            with Supervisor(each) as supervisor:
                state = supervisor.close_as_preempted(state, ended.cause)
        rows.append((each, state))
    return _in_order_of_return(rows)


def _in_order_of_return(rows: list[Row]) -> list[Row]:
    # A run that has had its turn gets it back, even if another has been moved to the front.
    return sorted(rows, key=lambda row: (row[1].has_ended and not row[1].has_started, row[0].rank))


def list_queue(pod: PodRef) -> tuple[list[QueueRow], UserError | None]:
    """With what kept the pod from answering, if anything."""
    facts, problem = QueueFacts(holder=None, waiting=[]), None
    try:
        facts = ask_queue(pod)
    except WorkError as error:
        problem = error
    known = known_queue(pod)
    keys = {run.folder_on_workers: run.key for run in known}
    rows = [QueueRow(0, facts["holder"], "running")] if facts["holder"] else []
    for each in facts["waiting"]:
        if (key := keys.get(each["folder"], each["run"])) != facts["holder"]:
            after = ", ".join(folder.rpartition("-")[0] for folder in each["after"]) or None
            rows.append(
                QueueRow(1 + sum(bool(row.position) for row in rows), key, "queued", each["since"], after)
            )
    shown = {row.run for row in rows}
    others, _ = look_at([run for run in known if run.key not in shown])
    rows += [
        QueueRow(None, run.key, now.state, None, ", ".join(awaited_names(run)) or None)
        for run, now in _in_order_of_return(others)
        if _is_interrupted(now)
    ]
    return rows, problem


def _is_interrupted(now: Snapshot) -> bool:
    return now.is_recoverable or now.state in ("stalled", "recovering")


def move(runs: Sequence[Run], position: int) -> tuple[list[Run], int]:
    """Those of `runs` that wait, together and in their order. Returns them, and where the first now is."""
    pod, by_folder = runs[0].latest.pod_ref, {run.folder_on_workers: run for run in runs}
    waiting = ask_queue(pod)["waiting"]
    moving = [by_folder[each["folder"]] for each in waiting if each["folder"] in by_folder]
    if not moving:
        raise RequestError(
            f"{runs[0].key} is not waiting in the queue of {pod.name}.",
            hint=f"See `podctl queue --pod {pod.name}`.",
        )
    others = [each["rank"] for each in waiting if each["folder"] not in by_folder]
    index = min(position - 1, len(others))
    if not others:
        return moving, 1
    low = others[index - 1] if index else others[0] - 1
    high = others[index] if index < len(others) else others[-1] + 1
    with Fleet(recall_pod(pod).workers()[:1]) as fleet:
        for number, run in enumerate(moving, 1):
            rank = low + (high - low) * number / (len(moving) + 1)
            if fleet.call(calls.move_in_queue, folder=run.folder_on_workers, rank=rank).require_all()[0]:
                recording.save_rank(run, rank)
                wait_until_stored(fleet, [run])
    return moving, index + 1
