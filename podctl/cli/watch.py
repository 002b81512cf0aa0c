"""`watch`: bring a run back from whatever its pod cannot mend itself."""

import subprocess
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import RunName
from podctl.cli.recovery_options import FallbackZones, Notify, Recreate, Webhook, given, policy_of
from trainer.spec.errors import WorkError

if TYPE_CHECKING:
    from podctl.runs.record import Run
    from podctl.runs.supervisor import Supervisor

_SECONDS_TO_START = 60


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
    from podctl.cli import console
    from podctl.cli.following import conclude, supervise
    from podctl.runs.importing import open_run
    from podctl.runs.policy import Hooks
    from podctl.runs.supervisor import Supervisor
    from podctl.runs.watcher import Watcher

    record = open_run(run)
    Hooks.of(record, given(webhook=webhook, notify=notify)).keep(record)
    with Watcher(record) as watcher:
        supervisor = Supervisor(watcher, policy_of(recreate, fallback_zones), patience=patience)
        snapshot = watcher.attempt_snapshot()
        if snapshot.is_recoverable or not snapshot.has_ended:
            _check(supervisor)
            if detach:
                zones = [] if fallback_zones is None else [f"--fallback-zones={fallback_zones}"]
                console.say(
                    _go_to_background(record, [f"--patience={patience}", *zones, *["--recreate"] * recreate])
                )
                return
        is_spot = bool(supervisor.cloud and supervisor.cloud.was_spot)
        conclude(supervise(supervisor, is_spot=is_spot, is_asked_for=True))


def _check(supervisor: "Supervisor") -> None:
    from podctl.cli import console
    from trainer.spec.errors import RequestError, UserError

    watcher = supervisor.watcher
    try:
        supervisor.check()
        if watcher.run.place and watcher.run.latest.zone and not watcher.run_folder():
            console.note(
                f"Cannot read {watcher.run.place} from here, so watch this run from no other machine."
            )
    except UserError as error:  # A service may start before the network does.
        if error.exit_status == RequestError.exit_status:
            raise
        console.note(error.message)
    if supervisor.cloud and not supervisor.cloud.may_replace:
        console.note(f"podctl did not create {watcher.run.latest.pod}, and replaces it only with --recreate.")


def _go_to_background(run: "Run", flags: list[str]) -> str:
    from podctl.runs.presence import watchers_of

    log_path, before = run.folder / "watch.log", watchers_of(run)
    with log_path.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "podctl", "watch", *flags, "--", run.key],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + _SECONDS_TO_START
    while not watchers_of(run) - before and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    if process.poll():
        raise WorkError("The watcher has ended at once.", hint=f"See {log_path}.")
    return f"Process {process.pid} watches {run.key} while this machine is awake. Its log: {log_path}"
