"""Start runs, follow them to their ends, and say how they ended."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import typer

from podctl.cli.inspecting import status_as_json
from podctl.cli.options import DETACHED
from podctl.cli.run_options import RunOptions
from podctl.pods.reference import PodRef
from podctl.runs.records import presence
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.attempts import StartedRuns
from podctl.runs.supervisor.following import Follower
from podctl.runs.supervisor.preparing import Cancelled
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.views import console
from podctl.views.following import show_attempts
from podctl.views.progress import LaunchDisplay
from podctl.views.status import ending
from trainer.spec.errors import WorkError


def start_and_follow(
    start: Callable[[LaunchDisplay], StartedRuns], options: RunOptions, name: str | None = None
) -> None:
    """Start runs and follow them. With `--json`, then print the status of `name`, or of those runs."""
    started = None
    try:
        with _output_on_standard_error() if options.as_json else contextlib.nullcontext():
            try:
                with LaunchDisplay() as progress:
                    started = start(progress)
            except Cancelled as stop:
                console.say(f"{stop} was stopped before it started.")
            except KeyboardInterrupt:
                console.note("Interrupted. `podctl runs` lists any run that had already started.")
                raise
            else:
                _follow_or_detach(started, options.detach or options.queue)
    finally:  # A failed run has a status too.
        if options.as_json and started:
            first = started.supervisors[0].run
            console.print_json(status_as_json(name or first.sweep or first.staged_as or first.key))
    if options.as_json and not started:
        console.print_json(None)


@contextlib.contextmanager
def _output_on_standard_error() -> Iterator[None]:
    """Redirect descriptor 1 as well as `sys.stdout`, since workers' logs are written straight to it."""
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


def _follow_or_detach(started: StartedRuns, detach: bool) -> None:
    supervisors = started.supervisors
    if detach:
        with supervisors[0]:
            console.say(_next_steps([supervisor.run for supervisor in supervisors], started.pod.is_spot))
        return
    follower = Follower(show_attempts, LaunchDisplay, variables=started.variables)
    ends = follow_all(follower, supervisors, (), is_spot=started.pod.is_spot)
    if all(snapshot.state == "failed" for snapshot in ends):
        started.pod.release()
    conclude_all(ends)


def follow_all(
    follower: Follower, supervisors: Sequence[Supervisor], queues: Sequence[PodRef], *, is_spot: bool
) -> list[Snapshot]:
    """Follow the runs and queues, and return the final snapshots of the runs of `supervisors`."""
    ends: list[Snapshot] = []
    try:
        for snapshot in follower.follow(supervisors, queues):
            ends.append(snapshot)
            # The caller reports the end of a single run, since that sets the exit status.
            if len(supervisors) != 1 or snapshot.run != supervisors[0].run.key:
                _report_end(snapshot)
    except KeyboardInterrupt:
        runs = [supervisor.run for supervisor in supervisors]
        console.say(f"Detached from {_name_of(runs)}. {_next_steps(runs, is_spot)}" if runs else "Detached.")
        raise typer.Exit(DETACHED) from None
    keys = {supervisor.run.key for supervisor in supervisors}
    return [snapshot for snapshot in ends if snapshot.run in keys]


def _name_of(runs: Sequence[Run]) -> str:
    first = runs[0]
    return first.key if len(runs) == 1 else (first.sweep or first.staged_as or first.key)


def _next_steps(runs: Sequence[Run], is_spot: bool) -> str:
    name, run = _name_of(runs), runs[-1]
    advice = f"See `podctl status {name}` and `podctl logs -f {name}`, or end it with `podctl stop {name}`."
    if presence.watchers_of(run):
        return advice
    if presence.was_interrupted(run):
        return f"It is not running, and nothing is watching it. `podctl watch {name}` brings it back."
    if is_spot:
        return (
            f"{advice}\nwarning: {run.latest.pod} is a spot pod, and nothing is watching it: after a "
            f"preemption the run stays down. `podctl watch {name} --detach` sees to that."
        )
    return advice


def conclude_all(ends: Sequence[Snapshot]) -> None:
    if len(ends) == 1:
        conclude(ends[0])
    elif unfinished := [end.run for end in ends if end.state in ("failed", "preempted")]:
        raise WorkError(f"{len(unfinished)} of {len(ends)} runs did not finish: {', '.join(unfinished)}.")
    elif ends:
        console.say(f"{sum(end.state == 'succeeded' for end in ends)} of {len(ends)} runs succeeded.")


def _report_end(snapshot: Snapshot) -> None:
    try:
        conclude(snapshot)
    except WorkError as error:
        console.print_error(error.message, error.hint)
    except typer.Exit:
        pass


def conclude(snapshot: Snapshot) -> None:
    name = snapshot.run
    if snapshot.state == "preempted":
        hint = f"{snapshot.hint or ''} Then `podctl resume {name}` goes on from the last checkpoint.".strip()
        if snapshot.is_recoverable:
            hint += f" `podctl watch {name} --recreate` does all of that."
        raise WorkError(f"{name} was preempted. {snapshot.cause}", hint=hint)
    if snapshot.state != "failed":
        console.say(ending(snapshot))
        return
    workers = "" if snapshot.culprit is None else f" --workers {snapshot.culprit}"
    hints = [snapshot.hint, f"Its log: podctl logs {name}{workers}"]
    # A plain resume would diverge again, so the run's own hint says how to go on.
    if snapshot.checkpoint_step and not snapshot.has_diverged:
        hints.append(f"To go on from step {snapshot.checkpoint_step}: podctl resume {name}")
    if not snapshot.has_started:
        console.print_error(
            f"{name} never had its turn. On {snapshot.cause}", f"To try again: podctl resume {name}"
        )
        raise typer.Exit(1)
    console.print_error(f"{name} failed on {snapshot.cause}", "\n".join(filter(None, hints)))
    raise typer.Exit(snapshot.exit_status or 1)
