"""Follow a run to its end, and say how it ended."""

import contextlib
from collections.abc import Iterator

import typer

from podctl.cli.options import DETACHED
from podctl.runs.records import presence
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.launch import Started
from podctl.runs.supervisor.recovery import follow_started
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.views import console
from podctl.views.following import show_attempts
from podctl.views.launch_progress import LaunchDisplay
from podctl.views.status import ending
from trainer.spec.errors import WorkError


def follow_or_detach(started: Started, detach: bool) -> None:
    """After a launch or a resume."""
    supervisor, is_spot = started.supervisor, started.pod.is_spot
    if detach:
        with supervisor:
            console.say(_goes_on(supervisor.run, is_spot))
        return
    with detaching_on_ctrl_c(supervisor, is_spot):
        snapshot = follow_started(started, show_attempts(supervisor), open_progress)
    conclude(snapshot)


def open_progress() -> contextlib.closing[LaunchDisplay]:
    return contextlib.closing(LaunchDisplay())


@contextlib.contextmanager
def detaching_on_ctrl_c(supervisor: Supervisor, is_spot: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        console.say(f"Detached from {supervisor.run.key}. {_goes_on(supervisor.run, is_spot)}")
        raise typer.Exit(DETACHED) from None


def _goes_on(run: Run, is_spot: bool) -> str:
    name = run.key
    later = f"It goes on: see `podctl status {name}`, `podctl logs -f {name}` and `podctl stop {name}`."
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
    if snapshot.checkpoint_step:
        hints.append(f"To go on from step {snapshot.checkpoint_step}: podctl resume {name}")
    console.print_error(f"{name} failed on {snapshot.cause}", "\n".join(filter(None, hints)))
    raise typer.Exit(snapshot.exit_status or 1)
