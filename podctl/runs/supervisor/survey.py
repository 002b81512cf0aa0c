"""Poll the states of many runs at once."""

import threading
import time
from collections.abc import Hashable, Sequence

from podctl.notices import notify
from podctl.pods.reference import PodRef
from podctl.remote.agents.fleet import Fleet
from podctl.runs.records.presence import first_preparations
from podctl.runs.records.record import Run, find_run, run_names
from podctl.runs.records.runner_state import NewerRunner
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.scores import with_kept_scores
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import UserError

_SECONDS_TO_SUM_UP = 0.4

Row = tuple[Run, Snapshot]


def survey(pod: PodRef | None = None, seconds: float | None = None) -> tuple[list[Row], list[UserError]]:
    """Poll every run, or those on one pod, oldest first. A damaged record is returned as a problem."""
    runs, problems = [], []
    for name in run_names():
        try:
            if (run := find_run(name)).latest.pod_ref == pod or not pod:
                runs.append(run)
        except UserError as error:
            problems.append(error)
    rows, more = poll_runs(runs, seconds)
    return rows, problems + more


def poll_runs(runs: Sequence[Run], seconds: float | None = None) -> tuple[list[Row], list[UserError]]:
    """A run whose pod has not answered after `seconds` is returned as it was last seen.

    Without `seconds`, the caller may act on what it sees, so a runner of a later podctl is an error.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    snapshots: dict[Supervisor, Snapshot] = {}
    problems: list[UserError] = []
    pods = [run.latest.pod_ref for run in runs]
    fleets: dict[PodRef, dict[Hashable, Fleet]] = {pod: {} for pod in pods}
    supervisors = {
        Supervisor(run, uses_keeper=deadline is not None, deadline=deadline, shared=fleets[pod]): pod
        for run, pod in zip(runs, pods, strict=True)
    }

    def look(pod: PodRef) -> None:
        for supervisor in [other for other in supervisors if supervisors[other] == pod]:
            try:
                with supervisor:
                    snapshots[supervisor] = supervisor.update()
            except UserError as error:
                problems.append(error)
        for fleet in fleets[pod].values():
            fleet.close()

    # Use daemon threads, because the command would wait for a pool at its exit.
    threads = [threading.Thread(target=look, args=(pod,), daemon=True) for pod in fleets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(None if deadline is None else max(deadline + _SECONDS_TO_SUM_UP - time.monotonic(), 0))
    for problem in problems:
        if seconds is None and isinstance(problem, NewerRunner):
            raise problem
    rows = [(observer.run, snapshots.get(observer) or observer.as_last_seen()) for observer in supervisors]
    return rows, problems.copy()


def snapshots_of(runs: Sequence[Run]) -> list[Row]:
    """Poll the runs, warn of any problem, and add their stored `podctl eval` scores."""
    rows, problems = poll_runs(runs)
    for problem in problems:
        notify(problem.with_hint)
    return [(run, with_kept_scores(snapshot, run)) for run, snapshot in rows]


def list_runs(seconds: float) -> list[tuple[float, Snapshot]]:
    """`podctl runs --json` lists the runs known on this machine, and launches that are still staging.

    An unfinished run whose pod does not answer within 3 s is `stalled`, with the last values seen. Each
    object has the fields of `status`, and one more:

    - `started`: When the run was first launched.
    """
    recorded, problems = survey(seconds=seconds)
    rows = [(run.attempts[0].started, with_kept_scores(snapshot, run)) for run, snapshot in recorded]
    for problem in problems:
        notify(problem.with_hint)
    return rows + first_preparations()
