"""Start a run's next attempt, for the user or for a watcher."""

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from podctl.deploy.progress import Progress
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.registry import use_pod
from podctl.runs.jobs.catalog import check_overrides_have_effect, job_of
from podctl.runs.jobs.job import UnpackBundle
from podctl.runs.jobs.launch import LaunchContext, Options
from podctl.runs.jobs.stored_inputs import unpack_from_anywhere
from podctl.runs.records.record import Run, find_run, run_names
from podctl.runs.records.run_folder import awaited_names, final_weights_places, rescued_place, run_at
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.attempts import NextAttempt, StartedRuns, connected, resolve_options
from podctl.runs.supervisor.importing import (
    UNKNOWN_POD,
    is_group,
    names_a_folder,
    open_run,
    open_runs,
    open_sibling,
)
from podctl.runs.supervisor.lease import Lease
from podctl.runs.supervisor.preparing import preparing
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import snapshots_of
from trainer.spec.errors import RequestError, WorkError


def resume(
    name: str,
    pod_name: str | None,
    zone: str | None,
    project: str | None,
    options: Options,
    progress: Progress,
) -> StartedRuns:
    """Resume a run. For a sweep or stages, resume in order the runs that ended without success."""
    asked = PodRef(pod_name or "", zone, project)
    if not is_group(name):
        if options.overrides:
            check_overrides_have_effect([open_run(name)], options.overrides)
        return _resume_one(name, asked, options, progress)
    rows = snapshots_of(open_runs([name]))
    unfinished = [
        run for run, now in rows if now.state != "succeeded" and (now.has_ended or now.is_out_of_reach)
    ]
    going = [run.key for run, now in rows if not (now.has_ended or now.is_out_of_reach)]
    if not unfinished:
        raise RequestError(
            f"{going[0]} is still going, and nothing of {name} needs a resume."
            if going
            else f"Every run of {name} has succeeded.",
            hint=f"To extend one, name it: podctl resume {rows[-1][0].key} --set train.steps=N"
            if options.overrides and not going
            else f"See `podctl status {name}`.",
        )
    check_overrides_have_effect(unfinished, options.overrides)
    for run in unfinished:  # Check every run before the first one starts.
        job_of(run.latest).check_overrides(run, options.overrides)
    started: list[StartedRuns] = []
    for run in unfinished:
        is_last = run.sweep or run is unfinished[-1]
        policy = {key: value for key, value in options.policy.items() if key != "on_finish" or is_last}
        is_queued = options.is_queued or bool(run.sweep or going or started)
        is_followed = run is not unfinished[-1]
        adjusted = dataclasses.replace(options, policy=policy, is_queued=is_queued, is_followed=is_followed)
        started.append(_resume_one(run.key, asked, adjusted, progress))
        started[-1].supervisors[0].disconnect()
    return started[0]._replace(supervisors=[result.supervisors[0] for result in started])


def _resume_one(name: str, asked: PodRef, options: Options, progress: Progress) -> StartedRuns:
    """Resume on the pod that the user `asked` for or, if that has no name, on the run's last one."""
    is_folder, run = names_a_folder(name), open_run(name)
    if not asked.name and run.latest.pod == UNKNOWN_POD:
        raise RequestError(f"It is not known where {run.key} ran.", hint="Name a pod with --pod.")
    if is_folder or (run.found_at and run.found_at == rescued_place(run)):
        options = dataclasses.replace(options, overrides=[*_overrides_for_folder(run), *options.overrides])
    # Its pod's name may since have been used in another project, or in the other API.
    named = asked if asked.name else run.latest.pod_ref
    pod = use_pod(PodRef(named.name, asked.zone, asked.project or named.project, named.kind))
    if run.latest.is_on(pod.ref):
        options = options.on_platform_of(run.latest)
    supervisor, lease = Supervisor(run), Lease(run)
    try:
        supervisor.catch_up()
        job_of(supervisor.run.latest).check_overrides(supervisor.run, options.overrides)
        last = _last_state(supervisor, pod, progress)
        if not lease.take(supervisor.from_folder(lambda folder: folder)):
            raise RequestError(
                f"Another command is bringing {run.key} back.",
                hint=f"`podctl stop {run.key}` ends a watcher.",
            )
        with preparing(run.key, pod.name, progress) as progress:
            start_next_attempt(supervisor, last, pod, options, progress)
    except BaseException:
        supervisor.disconnect()
        raise
    finally:
        lease.release()
    return StartedRuns([supervisor], pod, options.variables)


def start_next_attempt(
    supervisor: Supervisor, last: Snapshot, pod: Pod, options: Options, progress: Progress
) -> None:
    """Start the attempt, and switch `supervisor` to it. The caller must hold the lease."""
    run, job = supervisor.run, job_of(supervisor.run.latest)
    awaited = [] if last.checkpoint_step else _awaited_runs(run, pod)
    # The queue pauses after a preemption notice, so a queued run does not start on those machines.
    had_notice = last.state == "preempted" and pod.machines == run.latest.machines
    is_queued = options.is_queued or bool(awaited or (options.recovery and (run.latest.queue or had_notice)))
    options = dataclasses.replace(resolve_options(run, pod, job, options), is_queued=is_queued)
    with unpacking_bundle(supervisor) as unpack:

        def prepared(options: Options) -> NextAttempt:
            context = LaunchContext(run, pod, options, progress, awaited=awaited)
            launch = job.resume(context, last, unpack)
            return NextAttempt(launch, context, last, lambda: supervisor.abandon(last))

        attempt = prepared(options)
        with connected(pod, run.key, progress) as starter:
            # If another run has taken the pod meanwhile, a recovered run must queue.
            holder, waiting = starter.queue["holder"], starter.queue["waiting"]
            is_taken = (holder or waiting) and holder != run.key
            if options.recovery and not is_queued and is_taken:
                attempt = prepared(dataclasses.replace(options, is_queued=True))
            starter.start_all([attempt])
    supervisor.switch_to(run, starter.fleet)
    # Worker 0 does this too, but not before the lease is given up.
    supervisor.from_folder(lambda folder: recording.upload_run(folder, run))


@contextlib.contextmanager
def unpacking_bundle(supervisor: Supervisor) -> Iterator[UnpackBundle]:
    """Yield a function that unpacks the latest attempt's bundle. It raises if the storage is down."""
    with tempfile.TemporaryDirectory() as scratch:
        run, name, into = supervisor.run, supervisor.run.latest.bundle, Path(scratch)

        @functools.cache
        def unpack() -> Path | None:
            return into if name and unpack_from_anywhere(run, name, into, supervisor.run_folder) else None

        yield unpack


def _awaited_runs(run: Run, pod: Pod) -> list[Run]:
    """Return the runs whose final weights this one starts from, and which have not succeeded yet."""
    origins = {place.rpartition("/")[2]: place for place in final_weights_places(run.latest.settings)}
    predecessors = []
    for name in awaited_names(run):
        if name in origins and (known := run_at(origins[name])):
            predecessors.append(known if known.stored() == known else open_run(origins[name]))
        elif before := find_run(name) if name in run_names() else open_sibling(run, name):
            predecessors.append(before)
    unfinished = [(before, now) for before, now in snapshots_of(predecessors) if now.state != "succeeded"]
    for before, now in unfinished:
        if now.has_ended or not before.latest.is_on(pod.ref):
            raise RequestError(
                f"{run.key} starts from {before.key}, which has not finished.",
                hint=f"`podctl resume {run.staged_as}` goes on from the first unfinished stage."
                if before.name == run.follows
                else f"Resume {before.key} if it has ended, and then {run.key} on the same pod.",
            )
    return [before for before, _ in unfinished]


def _overrides_for_folder(run: Run) -> list[str]:
    """A run that is resumed by its folder keeps saving to that folder, even if it is a copy."""
    if run.latest.program:
        return []
    parent, _, name = str(run.found_at).rpartition("/")
    if name != run.name:
        raise RequestError(
            f"{run.found_at} holds the run '{run.name}', and a run saves under its own name.",
            hint=f"Rename the folder to {parent}/{run.name}.",
        )
    is_in_place = os.path.expanduser(str(run.place)) == run.found_at
    return [] if is_in_place else [f"checkpoint.dir={json.dumps(parent or '/')}"]


def _last_state(supervisor: Supervisor, pod: Pod, progress: Progress) -> Snapshot:
    """Return the run's last state. Refuse a run that is still going, or that may still be going on `pod`."""
    last, run = supervisor.update(), supervisor.run
    if last.has_ended:
        supervisor.archive(last)
    elif last.state != "stalled" or not last.is_out_of_reach:
        raise RequestError(f"{run.key} is still {last.state}.", hint=f"`podctl stop {run.key}` ends it.")
    elif run.latest.pod_ref == pod.ref and not (pod.is_local and run.is_imported(run.latest)):
        raise WorkError(f"No worker of {pod.name} can be reached.", hint="Resume on another pod with --pod.")
    else:
        progress.say(f"{run.latest.pod} cannot be reached. Make sure that the run is not still going there.")
    return last
