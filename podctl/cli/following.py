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
from podctl.runs.supervisor.attempts import Started
from podctl.runs.supervisor.following import Follower
from podctl.runs.supervisor.preparing import Cancelled
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.views import console
from podctl.views.following import show_attempts
from podctl.views.progress import LaunchDisplay
from podctl.views.status import ending
from trainer.spec.errors import WorkError


def start_and_follow(
    start: Callable[[LaunchDisplay], Started], options: RunOptions, name: str | None = None
) -> None:
    """With `--json`, this ends by printing the status of `name`, or else of the runs that were started."""
    started, as_json = None, options.as_json
    try:
        with _output_on_standard_error() if as_json else contextlib.nullcontext():
            try:
                with open_progress() as progress:
                    started = start(progress)
            except Cancelled as stop:
                console.say(f"{stop} was stopped before it started.")
            except KeyboardInterrupt:
                console.note("Interrupted. `podctl runs` lists any run that had already started.")
                raise
            else:
                _follow_or_detach(started, options.detach or options.queue)
    finally:  # A failed run has a status too.
        if as_json and started:
            first = started.supervisors[0].run
            console.print_json(status_as_json(name or first.sweep or first.staged_as or first.key))
    if as_json and not started:
        console.print_json(None)


@contextlib.contextmanager
def _output_on_standard_error() -> Iterator[None]:
    """Redirects the descriptor as well as `sys.stdout`, since workers' logs are written straight to it."""
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


def _follow_or_detach(started: Started, detach: bool) -> None:
    supervisors, is_spot = started.supervisors, started.pod.is_spot
    if detach:
        with supervisors[0]:
            console.say(_goes_on([each.run for each in supervisors], is_spot))
        return
    follower = Follower(show_attempts, open_progress, variables=started.variables)
    ends = follow_all(follower, supervisors, (), is_spot=is_spot)
    if all(each.state == "failed" for each in ends):
        started.pod.release()
    conclude_all(ends)


def open_progress() -> contextlib.closing[LaunchDisplay]:
    return contextlib.closing(LaunchDisplay())


def follow_all(
    follower: Follower, supervisors: Sequence[Supervisor], queues: Sequence[PodRef], *, is_spot: bool
) -> list[Snapshot]:
    """Until Ctrl-C detaches. Returns how those of `supervisors` ended. Of several runs, each end is told."""
    ends: list[Snapshot] = []
    try:
        for ended in follower.follow(supervisors, queues):
            ends.append(ended)
            if len(supervisors) != 1 or ended.run != supervisors[0].run.key:
                _tell(ended)
    except KeyboardInterrupt:
        runs = [each.run for each in supervisors]
        console.say(f"Detached from {_name_of(runs)}. {_goes_on(runs, is_spot)}" if runs else "Detached.")
        raise typer.Exit(DETACHED) from None
    own = {each.run.key for each in supervisors}
    return [each for each in ends if each.run in own]


def _name_of(runs: Sequence[Run]) -> str:
    return (runs[0].sweep or runs[0].staged_as if runs[1:] else None) or runs[0].key


def _goes_on(runs: Sequence[Run], is_spot: bool) -> str:
    name, run = _name_of(runs), runs[-1]
    later = f"See `podctl status {name}` and `podctl logs -f {name}`, or end it with `podctl stop {name}`."
    if presence.watchers_of(run):
        return later
    if presence.was_interrupted(run):
        return f"It is not running, and nothing is watching it. `podctl watch {name}` brings it back."
    if is_spot:
        return (
            f"{later}\nwarning: {run.latest.pod} is a spot pod, and nothing is watching it: after a "
            f"preemption the run stays down. `podctl watch {name} --detach` sees to that."
        )
    return later


def conclude_all(ends: Sequence[Snapshot]) -> None:
    if len(ends) == 1:
        conclude(ends[0])
    elif unfinished := [each.run for each in ends if each.state in ("failed", "preempted")]:
        raise WorkError(f"{len(unfinished)} of {len(ends)} runs did not finish: {', '.join(unfinished)}.")
    elif ends:
        console.say(f"{sum(each.state == 'succeeded' for each in ends)} of {len(ends)} runs succeeded.")


def _tell(snapshot: Snapshot) -> None:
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
    hints = [
        snapshot.hint,
        f"Its log: podctl logs {name}{'' if snapshot.culprit is None else f' --workers {snapshot.culprit}'}",
    ]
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
