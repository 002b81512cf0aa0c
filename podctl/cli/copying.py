"""The `push` and `pull` commands."""

import posixpath
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.main import treat_termination_as_ctrl_c
from podctl.cli.options import PodOption, Project, Workers, Zone, choose_pod, choose_workers
from podctl.views import console
from trainer.spec.errors import RequestError, counted

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from podctl.runs.records.record import Run


def push(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A file or a folder on this machine.")],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The path on each worker, relative to its home.")
    ],
    pod: PodOption = None,
    workers: Workers = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also send .git, private keys and what .gitignore lists.")
    ] = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Copy files to every worker.

    Only changed content is sent, up to 200,000 entries, and files that only the worker has stay. `push src
    code` makes `code` hold what is in `src`. If DST ends in a slash or is the home, the folder itself goes
    there, as with rsync. Modes, links and empty folders are kept. A file that git tracks, or that you name,
    is sent even if it is ignored.

    A large push goes up your link once, and the workers pass it on over TLS between their internal addresses.
    A worker for which that fails gets its copy directly.

    Examples:
        podctl push . code
    """
    from podctl.remote.keeper.client import pooled_fleet
    from podctl.remote.transfer.copying import Push
    from podctl.views.transfer_progress import TransferDisplay

    files = Push(source, destination, everything=everything)
    with pooled_fleet(choose_pod(pod, zone, project).workers()) as fleet:
        chosen = choose_workers(workers, len(fleet.workers))
        with closing(TransferDisplay(len(chosen))) as display:
            outcomes = files.to(fleet, chosen, display.advance)
    display.conclude(outcomes.values, files.files, files.ignored, files.private_keys)
    outcomes.require_all()


def pull(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SRC]", help="A file or folder on each worker. Its last part may be a pattern."
        ),
    ] = None,
    destination: Annotated[
        Path | None,
        typer.Argument(metavar="[DST]", help="A folder here, which gets a worker-N folder for each worker."),
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(
            "--run",
            metavar="RUN",
            help="Copy from this run's copy of --code: SRC, or else all that your program wrote. DST "
            "defaults to ./RUN.",
        ),
    ] = None,
    pod: PodOption = None,
    workers: Workers = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Copy files from every worker.

    Nothing is written outside DST, and an interrupted pull leaves no partial file. With --run, the files come
    from the storage once the pod is gone.

    Examples:
        podctl pull 'logs/*.txt' logs
        podctl pull --run hello
    """
    treat_termination_as_ctrl_c()
    if run is None:
        if source is None or destination is None:
            raise RequestError(
                "pull takes SRC and DST.", hint="For what a program wrote: podctl pull --run RUN"
            )
        _pull(choose_pod(pod, zone, project), workers, source, destination)
        return
    from podctl.pods.registry import recall_pod
    from podctl.runs.supervisor.importing import open_run

    record = open_run(run)
    if destination is None:
        source, destination = None, Path(source or record.key)
    target = choose_pod(pod, zone, project) if pod else recall_pod(record.latest.pod_ref)
    if not pod and _pull_from_storage(record, target, workers, source, destination):
        return
    program = record.latest.program
    if not (program and program.code):
        raise RequestError(
            f"{record.key} was launched without --code, and so has no folder of its own.",
            hint="Such a program runs in the workers' homes: use `podctl pull SRC DST`."
            if program
            else f"See `podctl checkpoints {record.key}`.",
        )
    _pull(target, workers, source, destination, lambda worker: f"~/.podctl/runs/{record.code_folder(worker)}")


def _pull_from_storage(
    run: "Run", pod: "Pod", workers: str | None, source: str | None, destination: Path
) -> bool:
    """Copy the run's files from the storage if its machines are gone. Return whether any were there."""
    from podctl.pods.pod import PodPreempted
    from podctl.runs.records.run_folder import RunFolder

    with suppress(PodPreempted):
        if not run.latest.machines or pod.workers_for_run(run.latest.machines, were_lost=True):
            return False
    if not (folder := RunFolder.of(run)):
        return False
    within = posixpath.normpath(source) if source else ""
    count = sum(
        folder.fetch_rescued(worker, within, destination.expanduser() / f"worker-{worker}")
        for worker in choose_workers(workers, run.latest.workers)
    )
    if count:
        console.say(f"Copied {counted(count, 'file')} from {folder.place}, since the pod is gone.")
    return bool(count)


def _pull(
    pod: "Pod",
    workers: str | None,
    source: str | None,
    destination: Path,
    within: Callable[[int], str] | None = None,
) -> None:
    from podctl.remote.keeper.client import pooled_fleet
    from podctl.remote.transfer import copying
    from podctl.views.transfer_progress import TransferDisplay

    with pooled_fleet(pod.workers()) as fleet:
        chosen = choose_workers(workers, len(fleet.workers))
        with closing(TransferDisplay(len(chosen))) as display:
            outcomes = copying.pull(fleet, chosen, source, destination.expanduser(), display.advance, within)
    display.conclude(outcomes.values)
    outcomes.require_all()
