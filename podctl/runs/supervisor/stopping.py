"""Stop a run for the user, or stop all of a pod's runs before the pod goes down."""

from collections.abc import Callable, Iterator

from podctl.pods.reference import PodRef
from podctl.runs.records.record import run_names
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.importing import is_group, open_runs
from podctl.runs.supervisor.preparing import cancel
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import Row, poll_runs, survey
from trainer.spec.errors import RequestError

_SECONDS_TO_SAVE = 60

Say = Callable[[str], None]


def stop_runs(name: str, seconds: int | None, say: Say) -> Iterator[Snapshot]:
    """Stop the runs, and yield the end of each that was live. If `seconds` is None, kill them at once."""
    cancelled = f"{name} was stopped before it started." if cancel(name) else None
    if cancelled and name not in run_names() and not is_group(name):
        say(cancelled)
        return
    runs = open_runs([name])
    for run in [run for run, _ in _waiting_first(poll_runs(runs)[0])] if len(runs) > 1 else runs:
        with Supervisor(run) as supervisor:
            if (snapshot := supervisor.update()).has_ended:
                if snapshot.is_recoverable:
                    supervisor.mark_stopped()
                say(cancelled or f"{run.key} had already ended: {snapshot.state}.")
                continue
            if snapshot.has_started:
                stopping = f"Stopping {run.key}. It has {seconds} s to save."
                say(f"Killing {run.key}." if seconds is None else stopping)
            snapshot = supervisor.stop(seconds or 0)
            supervisor.archive(snapshot)
        yield snapshot


def _waiting_first(rows: list[Row]) -> list[Row]:
    """Sort from the end of the queue, so that no run starts only to be stopped."""
    return sorted(rows, key=lambda row: (row[1].has_started, -row[0].rank))


def close_runs_on(pod: PodRef, may_stop: Callable[[str], bool], say: Say, *, is_deleting: bool) -> None:
    """Stop the pod's runs, and copy the logs of all its runs while that can still be done."""
    for run, snapshot in _waiting_first(survey(pod)[0]):
        with Supervisor(run) as supervisor:
            if not (snapshot.has_ended or (snapshot.state == "stalled" and snapshot.is_out_of_reach)):
                if not may_stop(warning := f"{run.name} is {snapshot.state} on {pod.name}."):
                    raise RequestError(warning, hint="Stop it first, or pass --yes.")
                say(f"Stopping {run.name}.")
                snapshot = supervisor.stop(_SECONDS_TO_SAVE)
            if snapshot.is_recoverable or not snapshot.has_ended:
                supervisor.mark_stopped()
            if snapshot.has_ended:
                supervisor.archive(snapshot)
            elif is_deleting:
                supervisor.abandon(snapshot)
