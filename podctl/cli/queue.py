from typing import Annotated

import typer

from podctl.cli.options import AsJson, PodOption, Project, RunName, Zone, pod_ref
from podctl.views import console
from trainer.spec.errors import RequestError


def queue(
    context: typer.Context,
    pod: PodOption = None,
    as_json: AsJson = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """List the runs that wait for a pod.

    `--queue` on launch, resume or branch adds a run, and `stop` withdraws it. A queue holds up to 128 runs,
    each as an idle process of about 20 MiB on every worker.

    Examples:
        podctl queue --pod my-v6e
    """
    if context.invoked_subcommand:
        return
    from podctl.pods.registry import find_pod, recall_pod
    from podctl.pods.settings import pod_names
    from podctl.runs.supervisor.queue import list_queue
    from podctl.views.lists import queue_view

    ref = pod_ref(pod, zone, project)
    # Do not look up a known pod in the cloud, since even one that is gone has a queue.
    ref = recall_pod(ref).ref if ref.name in pod_names() else find_pod(ref).ref
    rows, problem = list_queue(ref)
    if problem:
        console.note(f"This is the queue as it was last known: {problem.message}")
    if as_json:
        console.print_json([row._asdict() for row in rows])
    elif rows:
        console.show(queue_view(rows))
    else:
        console.say("It is empty." if problem else f"{ref.name} is free, and its queue is empty.")
    if not as_json and any(row.position is None for row in rows):
        console.say(f"`podctl watch --pod {ref.name}` brings back those that have no position.")


def move(
    run: RunName,
    position: Annotated[
        int, typer.Argument(metavar="POSITION", min=1, help="The new position, where 1 starts next.")
    ],
    pod: Annotated[
        str | None, typer.Option("--pod", metavar="POD", help="Refuse unless the run waits for this pod.")
    ] = None,
) -> None:
    """Move a waiting run or sweep within the queue.

    Examples:
        podctl queue move cool 1
    """
    from podctl.pods.registry import canonical_name
    from podctl.runs.supervisor import queue
    from podctl.runs.supervisor.importing import open_runs

    runs = open_runs([run])
    if pod and canonical_name(pod) != runs[0].latest.pod:
        raise RequestError(f"{run} is on {runs[0].latest.pod}, and not on {pod}.")
    moved, first = queue.move(runs, position)
    for place, record in enumerate(moved, first):
        console.say(f"{record.key} is now number {place} in the queue of {record.latest.pod}.")
