"""The `exec`, `attach` and `forward` commands."""

import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.main import treat_termination_as_ctrl_c
from podctl.cli.options import (
    AsJson,
    OptionalPodName,
    PodOption,
    Project,
    RunOption,
    Workers,
    Zone,
    choose_pod,
    choose_workers,
    pod_ref,
)
from podctl.views import console
from trainer.spec.errors import RequestError, WorkError, counted

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from podctl.pods.workers import Worker
    from podctl.remote.agents.fleet import Outcomes
    from podctl.remote.commands.results import CommandExit


def execute(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- CMD...",
            help="One argument is a line for the login shell. Several arrive exactly as typed.",
        ),
    ],
    pod: PodOption = None,
    workers: Workers = None,
    group: Annotated[
        bool, typer.Option("--group", help="Show each distinct result once, at the end.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(min=0.001, max=1e9, metavar="SECONDS", help="End the command after this long."),
    ] = None,
    no_stdin: Annotated[
        bool,
        typer.Option(
            "--no-stdin", "-n", help="Leave standard input unread. Otherwise each worker gets all of it."
        ),
    ] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Close the connections that were kept open, and log in again.")
    ] = False,
    as_json: AsJson = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Run a command on every worker.

    The command starts in the worker's home, with no terminal, and is sent only once. The exit status is 1 if
    it fails on any worker. Output is shown as text, and lines are cut after about 64 KiB, so use `pull` for
    exact bytes.

    Ctrl-C and a timeout send SIGTERM to the command's process group, and SIGKILL two seconds later. If a
    connection is cut or silent for ten seconds, the outcome is reported as unknown and the command is not
    ended.

    Examples:
        podctl exec --group -- df -h /
        podctl exec --workers 0-3 -- 'ps aux | grep python'
    """
    from podctl.remote.keeper import client as keeper
    from podctl.remote.ssh.quoting import command_line
    from podctl.views.command_output import GroupedOutput, JsonOutput, StreamedOutput

    if group and as_json:
        raise RequestError("--group and --json are two ways to show the output.", hint="Choose one.")
    all_workers = choose_pod(pod, zone, project).workers()
    chosen = choose_workers(workers, len(all_workers))
    text_output = GroupedOutput if group else StreamedOutput
    output = JsonOutput(chosen) if as_json else text_output(chosen)
    line = command[0] if len(command) == 1 else command_line(command)
    if fresh:
        keeper.forget(all_workers)
    treat_termination_as_ctrl_c()
    has_input = not no_stdin and _has_input()
    try:
        keeper.execute([all_workers[index] for index in chosen], line, output, has_input, timeout)
    except KeyboardInterrupt:
        output.finish()
        _warn(_failures(all_workers, output.endings))
        raise
    output.finish()
    _failures(all_workers, output.endings).require_all()


def _has_input() -> bool:
    """Return whether there is input to send. A background job would be stopped if it read its terminal."""
    if sys.stdin is None or os.path.samestat(os.fstat(0), os.stat(os.devnull)):
        return False
    try:
        return not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _failures(workers: Sequence["Worker"], endings: Mapping[int, "CommandExit"]) -> "Outcomes[None]":
    from podctl.remote.agents.fleet import Outcomes

    errors = {
        index: ending.problem or WorkError(f"exit status {ending.exit_code}.")
        for index, ending in endings.items()
        if ending.problem or ending.exit_code
    }
    return Outcomes(workers, {}, errors)


def _warn(outcomes: "Outcomes[None]") -> None:
    if outcomes.errors:
        console.note(outcomes.describe_errors())


def attach(
    name: OptionalPodName = None,
    place: Annotated[str | None, typer.Argument(metavar="[ZONE]", help="The zone, as with --zone.")] = None,
    pod: PodOption = None,
    workers: Workers = None,
    logs: Annotated[
        bool, typer.Option("--logs", help="Follow each worker's log, in place of a shell.")
    ] = False,
    run: RunOption = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Set the session up, and stay outside it.")
    ] = False,
    kill: Annotated[
        bool, typer.Option("--kill", help="End the tmux sessions of the pod, which must be named.")
    ] = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Open synchronized tmux shells on all workers.

    What you type goes to every pane, and F12 turns that off and on. It needs tmux 3.2 and ssh on this
    machine, and shows up to 512 workers. Attaching again reuses the session podctl-NAME, fits it to the
    terminal and restarts its dead panes. Your other tmux sessions keep their settings.

    Examples:
        podctl attach my-v6e
        podctl attach --logs
    """
    from podctl.pods.registry import canonical_name
    from podctl.remote.tmux.panes import PaneSession
    from podctl.remote.tmux.server import Tmux

    if (name and pod and name != pod) or (place and zone and place != zone):
        raise RequestError("The pod or its zone is named twice.", hint="Write `podctl attach NAME [ZONE]`.")
    tmux = Tmux()
    name = name or pod
    logs = logs or bool(run)
    if kill:
        name = canonical_name(pod_ref(name, may_guess=False).name)
        subset = None if workers is None else choose_workers(workers, 1 << 16)
        count = PaneSession(tmux, name, subset, {} if logs else None).kill(whole_pod=not (subset or logs))
        console.say(f"Ended {counted(count, 'tmux session')} of {name}.")
        return
    if run and not name:
        from podctl.runs.supervisor.importing import open_run

        name = open_run(run).latest.pod
    target = choose_pod(name, place or zone, project)
    folders = _log_folders(target, run) if logs else None
    all_workers = target.workers()
    chosen = choose_workers(workers, len(all_workers))
    shells = PaneSession(tmux, target.name, None if len(chosen) == len(all_workers) else chosen, folders)
    outcomes = shells.open(all_workers, chosen, tmux.client_size() or shutil.get_terminal_size())
    if detach or not console.is_interactive():
        console.say(f"The tmux session {shells.name} has {counted(len(chosen), 'pane')}.")
        outcomes.require_all()
        return
    _warn(outcomes)
    shells.enter()


def _log_folders(pod: "Pod", name: str | None) -> dict[int, str]:
    from podctl.cli.inspecting import current_run, runs_or_latest
    from podctl.runs.monitor.logs import log_folders
    from podctl.runs.supervisor.queue import known_queue

    runs = runs_or_latest(name) if name else known_queue(pod.ref)
    return log_folders(pod, current_run(runs) if runs else None)


def forward(
    ports: Annotated[
        list[str],
        typer.Argument(
            metavar="PORT...", help="A port on the worker, or LOCAL:REMOTE to choose the port here."
        ),
    ],
    pod: PodOption = None,
    worker: Annotated[int, typer.Option(min=0, metavar="N", help="Forward to this worker.")] = 0,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Reach a worker's ports from this machine.

    Each port is served on this machine's loopback address until Ctrl-C, under the same number if that is
    free.

    Examples:
        podctl forward 6006
    """
    from podctl.remote.ssh.tunnel import Tunnel, parse_ports

    pairs = [parse_ports(text) for text in ports]
    all_workers = choose_pod(pod, zone, project).workers()
    if worker >= len(all_workers):
        raise RequestError(f"There is no worker {worker}.", hint=f"The last is {len(all_workers) - 1}.")
    tunnel = Tunnel(all_workers[worker], console.note)
    for pair in pairs:
        console.say(f"http://127.0.0.1:{tunnel.open(pair)} leads to port {pair.remote} of worker {worker}.")
    try:
        while True:
            signal.pause()
    except KeyboardInterrupt:
        return
