"""See a run to its end, through whatever a watcher can mend, and say how it ended."""

import contextlib
from collections.abc import Sequence
from contextlib import closing

import typer

from podctl.cli import console
from podctl.cli.displays import LaunchDisplay, Look, follow, print_logs
from podctl.cli.options import DETACHED
from podctl.pods.pod import Pod
from podctl.runs import presence
from podctl.runs.history import LogReader
from podctl.runs.snapshot import Snapshot
from podctl.runs.supervisor import Supervisor
from podctl.runs.watcher import Watcher
from podctl.views.status import ending
from trainer.spec.errors import UserError, WorkError


def see_out(watcher: Watcher, pod: Pod, variables: Sequence[str], detach: bool) -> None:
    """After a launch or a resume. Of `variables`, the secret ones are kept nowhere else."""
    with watcher:
        if detach:
            console.say(_goes_on(watcher, pod.is_spot))
            return
        snapshot = supervise(Supervisor(watcher, variables=variables), is_spot=pod.is_spot)
    if snapshot.state == "failed":
        pod.release()
    conclude(snapshot)


def supervise(supervisor: Supervisor, *, is_spot: bool, is_asked_for: bool = False) -> Snapshot:
    """Unless `is_asked_for`, a run that may not be restarted is only followed."""
    watcher = supervisor.watcher
    may_mend = is_asked_for or watcher.run.latest.rules.max_restarts > 0
    reader = LogReader(range(watcher.run.latest.workers), watcher.run.latest.number)

    def show(look: Look) -> Snapshot:
        # The user's own program has only its output to show.
        return (
            print_logs(watcher, reader, look, to_the_end=True) if watcher.run.latest.program else follow(look)
        )

    try:
        with presence.watching(watcher.run) if may_mend else contextlib.nullcontext():
            while True:
                with contextlib.suppress(UserError):  # It is tried again when it is needed.
                    if may_mend and supervisor.cloud:
                        supervisor.cloud.prepare()
                ended = show(supervisor.look if may_mend else watcher.snapshot)
                with closing(LaunchDisplay()) as display:
                    final = (
                        supervisor.recover(ended, display)
                        if may_mend
                        else supervisor.conclude(ended, display)
                    )
                if final:
                    return final
    except KeyboardInterrupt:
        console.say(f"Detached from {watcher.run.key}. {_goes_on(watcher, is_spot)}")
        raise typer.Exit(DETACHED) from None


def _goes_on(watcher: Watcher, is_spot: bool) -> str:
    name = watcher.run.key
    later = f"It goes on: see `podctl status {name}`, `podctl logs -f {name}` and `podctl stop {name}`."
    if presence.watchers_of(watcher.run):
        return later
    if presence.was_interrupted(watcher.run):
        return f"It is not running, and nothing is watching it. `podctl watch {name}` brings it back."
    if is_spot:
        return (
            f"{later}\nwarning: {watcher.run.latest.pod} is a spot pod, and nothing is watching it: after a "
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
    console.complain(f"{name} failed on {snapshot.cause}", "\n".join(filter(None, hints)))
    raise typer.Exit(snapshot.exit_status or 1)
