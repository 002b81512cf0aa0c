"""The `checkpoints`, `rm` and `gc` commands."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import (
    AsJson,
    Project,
    RunName,
    RunNames,
    Yes,
    Zone,
    confirm_deletion,
    pod_option,
    pod_ref,
)
from podctl.views import console
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.runs.housekeeping import Removal

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")]


def checkpoints(run: RunName, as_json: AsJson = False) -> None:
    """List a run's checkpoints and their sizes.

    It also names the runs that have yet to start from each checkpoint, which protects it from deletion.

    Examples:
        podctl checkpoints first
    """
    from podctl.runs.housekeeping import Checkpoint, StoredRun
    from podctl.runs.supervisor.importing import open_runs
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views.lists import checkpoints_view

    saved: list[Checkpoint] = []
    for record in open_runs([run]):
        if record.latest.program:
            raise RequestError(f"{record.key} runs your own program, whose checkpoints podctl does not know.")
        with Supervisor(record) as supervisor:
            saved += StoredRun(supervisor).checkpoints()
    if as_json:
        console.print_json([checkpoint._asdict() for checkpoint in saved])
    elif saved:
        console.show(checkpoints_view(saved))
    else:
        console.say(f"{run} has no checkpoint.")


def rm(
    runs: RunNames,
    with_checkpoints: Annotated[
        bool,
        typer.Option(
            "--checkpoints", help="Also delete the checkpoints, and the metrics and logs stored beside them."
        ),
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Delete ended runs, and optionally their checkpoints.

    It lists what it would delete, and asks. That is the run's record, logs and metrics on this machine, and
    podctl's files of it on the workers that can be reached. Without --checkpoints, the run can be opened
    again by its folder.

    Exports, damaged checkpoints that were set aside, and your own files always stay. Fetch what your own
    program wrote with `pull --run` first, because podctl then forgets where that is.

    Examples:
        podctl rm lr --checkpoints --dry-run
    """
    from podctl.runs.housekeeping import plan_rm
    from podctl.runs.supervisor.importing import open_runs

    with ExitStack() as stack:
        records = open_runs(runs)
        is_done = _delete(plan_rm(records, with_checkpoints, stack), dry_run=dry_run, yes=yes)
    for record in records:
        if is_done and not with_checkpoints and record.place:
            console.say(f"Any checkpoints of {record.key} stay in {record.found_at or record.place}.")


def gc(
    pod: Annotated[str | None, pod_option("The pod to clean up. Default: $PODCTL_POD.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Free disk space on a pod's workers.

    It deletes the files of ended runs once their logs are copied here, and the bundles and environments that
    nothing uses. It leaves this release's environments, uv's downloads, runs that this machine does not know,
    and whatever your own program wrote.

    Examples:
        podctl gc --pod my-v6e --dry-run
    """
    from podctl.pods.registry import use_pod
    from podctl.remote.agents.fleet import Fleet
    from podctl.runs.housekeeping import plan_gc

    target = use_pod(pod_ref(pod, zone, project, may_guess=False))
    try:
        with Fleet(target.workers()) as fleet:
            _delete(plan_gc(target, fleet), dry_run=dry_run, yes=yes)
    finally:
        target.release()


def _delete(removals: "list[Removal]", *, dry_run: bool, yes: bool) -> bool:
    from podctl.views.lists import removals_view
    from podctl.views.status import format_bytes

    if not removals:
        console.say("There is nothing to delete.")
        return False
    console.show(removals_view(removals))
    size = format_bytes(sum(removal.size for removal in removals))
    if dry_run:
        console.say(f"That would delete {size}.")
        return False
    confirm_deletion(size, f"Delete these {size}?", yes)
    for removal in removals:
        removal.carry_out()
    console.say(f"Deleted {size}.")
    return True
