"""The `watch` command, which runs the watcher in the foreground or as a background process."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import pod_option, pod_ref, run_argument
from podctl.cli.run_options import RunOptions, with_run_options
from podctl.views import console
from trainer.spec.errors import RequestError, WorkError

if TYPE_CHECKING:
    from podctl.runs.records.record import Run

_SECONDS_TO_START = 60


@with_run_options(only=("recreate", "fallback_zones", "webhook", "notify"))
def watch(
    run: Annotated[
        str | None, run_argument("[RUN]", "The name of a run or a sweep, or a run's folder.")
    ] = None,
    pod: Annotated[str | None, pod_option("Watch this pod's run and queue, in place of RUN.")] = None,
    *,
    options: RunOptions,
    patience: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Wait this long for a pod under repair before replacing it, and in one zone's queue "
            "before trying the next.",
        ),
    ] = 600,
    detach: Annotated[
        bool,
        typer.Option(
            "--detach", help="Keep watching in the background, with a log in $PODCTL_HOME/runs/RUN/watch.log."
        ),
    ] = False,
) -> None:
    """Bring a run and its queue back after preemptions.

    After a preemption it deletes what is left of the pod, asks for the same pod, and resumes. It also
    recovers from a reboot. It follows the run and then the pod's queue, and exits as the run's launch would.
    Run it on a machine that stays on.

    It asks for one pod at a time, on terms that cost no more than the original's. It deletes a new pod that
    no run can use, and never brings back one that its owner deleted.

    A watcher can be killed and restarted at any moment. Several may watch one run: one acts, under a lease in
    the run's folder that passes on 45 s after its holder dies. A machine that cannot write there must be the
    only watcher.

    Examples:
        podctl watch first --detach
        podctl watch gs://my-bucket/runs/first --fallback-zones us-east1-d
    """
    from podctl.cli.following import conclude_all, follow_all
    from podctl.runs.supervisor.following import Follower
    from podctl.runs.supervisor.policy import Hooks, add_missing_hooks, change_hooks
    from podctl.runs.supervisor.queue import known_queue
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views.following import show_attempts
    from podctl.views.progress import LaunchDisplay

    runs = _runs_to_watch(run, pod)
    hooks = options.hooks()
    for record in runs:
        Hooks.of(record, hooks)  # This validates the webhook's URL, and stores nothing yet.
    pods = list(dict.fromkeys(record.latest.pod_ref for record in runs))
    queued = [record for ref in pods for record in known_queue(ref, runs)]
    asked_for = {record.key for record in runs} if run else ()
    follower = Follower(
        show_attempts, LaunchDisplay, options.policy(), pod_timeout=patience, asked_for=asked_for
    )
    first, is_spot = follower.check_first(queued)
    # Store the hooks only now, when every check has passed.
    for record in runs:
        change_hooks(record, hooks)
    for record in queued:
        add_missing_hooks(record, hooks)
    if detach and first:
        flags = [f"--patience={patience}"]
        if options.fallback_zones is not None:
            flags.append(f"--fallback-zones={options.fallback_zones}")
        if options.recreate:
            flags.append("--recreate")
        subject = runs[0].key if run and len(runs) == 1 else run
        target = ["--", subject] if subject else [f"--pod={pod}"]
        console.say(_watch_in_background(first, subject or f"the queue of {pod}", [*flags, *target]))
        return
    conclude_all(follow_all(follower, list(map(Supervisor, runs)), pods, is_spot=is_spot))


def _runs_to_watch(run: str | None, pod: str | None) -> "list[Run]":
    from podctl.pods.registry import recall_pod
    from podctl.runs.records.record import readable_runs
    from podctl.runs.supervisor.importing import open_runs
    from podctl.runs.supervisor.queue import known_queue, may_continue

    if bool(run) == bool(pod):
        raise RequestError(
            "Name either a run or a pod.", hint="For a pod's whole queue: podctl watch --pod POD"
        )
    if run:
        # If the user named a copy of a run's folder, use the original, which has the lease and the record.
        return [record.stored() or record for record in open_runs([run])]
    ref = recall_pod(pod_ref(pod)).ref
    on_pod = [record for record in readable_runs() if record.latest.is_on(ref)]
    on_pod.sort(key=lambda record: record.latest.started)
    # The pod's latest run counts as the head of its queue, even if no other run is waiting.
    if not (runs := known_queue(ref, list(filter(may_continue, on_pod[-1:])))):
        raise RequestError(f"Nothing is in the queue of {ref.name}.", hint="To watch one run, name it.")
    return runs


def _watch_in_background(run: "Run", subject: str, arguments: list[str]) -> str:
    """Start a detached watcher, wait until it watches its first `run`, and return a line for the user."""
    import subprocess

    from podctl.runs.records.presence import watchers_of

    log_path = run.folder / "watch.log"
    before = watchers_of(run)
    with log_path.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "podctl", "watch", *arguments],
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
    return f"Process {process.pid} watches {subject} while this machine is awake. Its log: {log_path}"
