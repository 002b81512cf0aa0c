"""`watch`."""

from typing import Annotated

import typer

from podctl.cli.options import RunName
from podctl.cli.recovery_options import FallbackZones, Notify, Recreate, Webhook, given, policy_of


def watch(
    run: RunName,
    recreate: Recreate = False,
    fallback_zones: FallbackZones = None,
    patience: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="With a sick pod, and with one zone's queue.")
    ] = 600,
    webhook: Webhook = None,
    notify: Notify = None,
    detach: Annotated[bool, typer.Option("--detach", help="Go on in the background.")] = False,
) -> None:
    """Follow a run to its end, and bring it back after a preemption or the loss of a worker."""
    from podctl.cli.following import conclude, detaching_on_ctrl_c, open_progress
    from podctl.runs.supervisor.background import watch_in_background
    from podctl.runs.supervisor.importing import open_run
    from podctl.runs.supervisor.policy import change_hooks
    from podctl.runs.supervisor.recovery import Recovery
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views import console
    from podctl.views.following import show_attempts

    record = open_run(run)
    change_hooks(record, given(webhook=webhook, notify=notify))
    with Supervisor(record) as supervisor:
        recovery = Recovery(supervisor, policy_of(recreate, fallback_zones), pod_timeout=patience)
        snapshot = supervisor.update_attempt()
        if snapshot.is_recoverable or not snapshot.has_ended:
            recovery.check()
            if detach:
                zones = [] if fallback_zones is None else [f"--fallback-zones={fallback_zones}"]
                flags = [f"--patience={patience}", *zones, *["--recreate"] * recreate]
                console.say(watch_in_background(record, flags))
                return
        with detaching_on_ctrl_c(supervisor, recovery.pod.was_spot):
            snapshot = recovery.follow(show_attempts(supervisor), open_progress, is_asked_for=True)
    conclude(snapshot)
