"""`push` and `pull`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from podctl.cli.interrupts import treat_termination_as_ctrl_c
from podctl.cli.options import PodOption, Project, Workers, Zone, choose_pod, choose_workers


def push(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A file or a folder on this machine.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="On each worker, starting at its home.")],
    pod: PodOption = None,
    workers: Workers = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Send .git and what .gitignore lists too.")
    ] = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Copy files to every worker. Only what has changed is sent."""
    from podctl.remote.keeper.client import kept_fleet
    from podctl.remote.transfer.copying import Push
    from podctl.views.transfer_progress import TransferDisplay

    files = Push(source, destination, everything=everything)
    with kept_fleet(choose_pod(pod, zone, project).workers()) as fleet:
        chosen = choose_workers(workers, len(fleet.workers))
        with closing(TransferDisplay(len(chosen))) as display:
            outcomes = files.to(fleet, chosen, display.advance)
    display.conclude(outcomes.values, files.files, files.ignored)
    outcomes.require_all()


def pull(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="On each worker: a file, a folder or a pattern.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="Gets a folder worker-N for each.")],
    pod: PodOption = None,
    workers: Workers = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Copy files from every worker, each into a folder of its own."""
    from podctl.remote.keeper.client import kept_fleet
    from podctl.remote.transfer import copying
    from podctl.views.transfer_progress import TransferDisplay

    treat_termination_as_ctrl_c()
    with kept_fleet(choose_pod(pod, zone, project).workers()) as fleet:
        chosen = choose_workers(workers, len(fleet.workers))
        with closing(TransferDisplay(len(chosen))) as display:
            outcomes = copying.pull(fleet, chosen, source, destination.expanduser(), display.advance)
    display.conclude(outcomes.values, None, 0)
    outcomes.require_all()
