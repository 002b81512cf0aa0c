"""Launch and resume: check, stage, start."""

import contextlib
import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from podctl.home import check_name
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.registry import use_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.runs.jobs.catalog import job_of
from podctl.runs.jobs.job import Job, NewJob
from podctl.runs.jobs.launch import Launch, LaunchContext, Options, StagedJob
from podctl.runs.records.preparation import Preparation
from podctl.runs.records.record import Attempt, Policy, Run, default_run_name, run_names
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.importing import UNKNOWN_POD, names_a_folder, open_run
from podctl.runs.supervisor.lease import Lease
from podctl.runs.supervisor.orders import attempt_orders
from podctl.runs.supervisor.policy import Hooks, settle_policy
from podctl.runs.supervisor.preparing import Announcer, Cancelled, preparing
from podctl.runs.supervisor.start import start
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.variables import settle_variables
from podctl.staging.environment import forwarded_variables
from podctl.staging.progress import Progress, wait_for_pod
from podctl.staging.reservation import reserve, wait_until_free
from podctl.staging.stage import describe_workers
from trainer.spec.errors import RequestError, WorkError


class Started(NamedTuple):
    supervisor: Supervisor  # with the open connections
    pod: Pod
    variables: Sequence[str]  # as for `--env`. The secret ones are kept nowhere else.


def launch(new: NewJob, named: PodRef, name: str | None, options: Options, progress: Progress) -> Started:
    """The pod is resolved only once the run has its name, from when `stop` can cancel this."""
    with _naming(name, new.source, progress) as (run, announcer):
        pod = use_pod(named)
        announcer.name_pod(pod.name)
        context = LaunchContext(run, pod, _settled(run, pod, new.job, options), announcer)
        fleet = _start_attempt(new.launch(context), context)
        return Started(Supervisor(run, fleet), pod, options.variables)


def resume(
    name: str,
    pod_name: str | None,
    zone: str | None,
    project: str | None,
    options: Options,
    progress: Progress,
) -> Started:
    """At the user's word, by default on the pod that it last ran on."""
    is_folder, run = names_a_folder(name), open_run(name)
    if not pod_name and run.latest.pod == UNKNOWN_POD:
        raise RequestError(f"It is not known where {run.key} ran.", hint="Name a pod with --pod.")
    if is_folder:
        options = dataclasses.replace(options, overrides=[*_overrides_for_folder(run), *options.overrides])
    # Its pod's name may since have been used in another project.
    pod = use_pod(
        PodRef(pod_name or run.latest.pod, zone, project or (None if pod_name else run.latest.project))
    )
    if run.latest.is_on(pod.ref) and not options.platform:
        cpu_devices = options.cpu_devices or run.latest.cpu_devices
        options = dataclasses.replace(options, platform=run.latest.platform, cpu_devices=cpu_devices)
    supervisor, lease = Supervisor(run), Lease(run)
    try:
        supervisor.catch_up()
        job_of(supervisor.run.latest).check_overrides(supervisor.run, options.overrides)
        last = _last_state(supervisor, pod, progress)
        if not lease.take(supervisor.watcher.from_folder(lambda folder: folder)):
            raise RequestError(
                f"Another command is bringing {run.key} back.",
                hint=f"`podctl stop {run.key}` ends a watcher.",
            )
        with preparing(run.key, pod.name, progress) as progress:
            start_next_attempt(supervisor, last, pod, options, progress)
    except BaseException:
        supervisor.watcher.connections.close()
        raise
    finally:
        lease.release()
    return Started(supervisor, pod, options.variables)


def start_next_attempt(
    supervisor: Supervisor, last: Snapshot, pod: Pod, options: Options, progress: Progress
) -> None:
    """And turn `supervisor` to it. The caller holds the lease."""
    run, watcher, job = supervisor.run, supervisor.watcher, job_of(supervisor.run.latest)
    context = LaunchContext(run, pod, _settled(run, pod, job, options), progress)
    with tempfile.TemporaryDirectory() as scratch:

        def unpack() -> Path | None:
            name = run.latest.bundle
            is_there = name and watcher.from_folder(lambda folder: folder.unpack_bundle(name, Path(scratch)))
            return Path(scratch) if is_there else None

        fleet = _start_attempt(
            job.resume(context, last, unpack),
            context,
            last,
            lambda: last.has_ended or supervisor.abandon(last),
        )
    watcher.switch_to(run, fleet)
    # Worker 0 does this too, but not before the lease is given up.
    watcher.from_folder(lambda folder: recording.upload_run(folder, run))


def _overrides_for_folder(run: Run) -> list[str]:
    """A run that is resumed by its folder goes on in that folder, which may be a copy."""
    parent, _, name = str(run.found_at).rpartition("/")
    if name != run.name:
        raise RequestError(
            f"{run.found_at} holds the run '{run.name}', and a run saves under its own name.",
            hint=f"Rename the folder to {parent}/{run.name}.",
        )
    is_in_place = os.path.expanduser(str(run.place)) == run.found_at
    return [] if is_in_place else [f"checkpoint.dir={json.dumps(parent or '/')}"]


@contextlib.contextmanager
def _naming(name: str | None, source: Path, progress: Progress) -> Iterator[tuple[Run, Announcer]]:
    if name is None:
        name = default_run_name(source, lambda name: Preparation.of(name) is not None)
    if check_name(name, "run") in run_names():
        raise RequestError(
            f"There is already a run named '{name}'.",
            hint=f"Choose another --name, or `podctl resume {name}`.",
        )
    with preparing(name, "-", progress) as announcer:
        yield Run.new(name), announcer


def _settled(run: Run, pod: Pod, job: Job, options: Options) -> Options:
    policy, hooks = settle_policy(run, pod.ref, job, options.policy), Hooks.of(run, options.hooks)
    return dataclasses.replace(
        options, policy=policy.model_dump(), hooks=hooks.model_dump(), cpu_devices=options.cpu_devices or 1
    )


def _last_state(supervisor: Supervisor, pod: Pod, progress: Progress) -> Snapshot:
    """Refuses a run that is still going, or may be on `pod`."""
    last, run = supervisor.update(), supervisor.run
    if last.has_ended:
        supervisor.archive.complete(last)
    elif last.state != "stalled" or not last.is_out_of_reach:
        raise RequestError(f"{run.key} is still {last.state}.", hint=f"`podctl stop {run.key}` ends it.")
    elif run.latest.pod_ref == pod.ref and not (pod.is_local and run.is_imported(run.latest)):
        raise WorkError(f"No worker of {pod.name} can be reached.", hint="Resume on another pod with --pod.")
    else:
        progress.say(f"{run.latest.pod} cannot be reached. Make sure that the run is not still going there.")
    return last


def _start_attempt(
    job: Launch,
    context: LaunchContext,
    last: Snapshot | None = None,
    close_last: Callable[[], object] = lambda: None,
) -> Fleet:
    """Returns the open connections, for watching the run."""
    run, pod, options, progress = context.run, context.pod, context.options, context.progress
    variables, kept = settle_variables(options.variables, run.latest.variables if run.attempts else {})
    hooks = Hooks.of(run, options.hooks)
    wait_for_pod(pod, progress)
    fleet = Fleet(pod.workers())
    try:
        facts = describe_workers(fleet)
        job.check(fleet, facts)
        deletions = pod.deletion_urls() if options.policy["on_finish"] == "delete" else None
        reserve(fleet, pod.name, run.key)
        # An install may need the user's variables too, but the agent must keep its own home.
        for_staging = {name: value for name, value in variables.items() if name != "HOME"}
        fleet.call(calls.set_variables, variables=forwarded_variables(pod) | for_staging).require_all()
        staged = job.stage(fleet, facts, variables)
        if options.recovery:
            options.recovery.check()
        attempt = _describe_attempt(context, staged, kept, last)
        close_last()
        start(
            fleet,
            run,
            attempt,
            staged.commands,
            lambda run: attempt_orders(run, hooks, pod.metadata_server, deletions),
        )
        hooks.keep(run)
        if not options.recovery:
            pod.remember_as_last()
    except BaseException as error:
        fleet.close()
        if isinstance(error, Cancelled):
            wait_until_free(fleet.workers, run.key)
        pod.release()
        raise
    progress.say(f"Started {run.key}.{f' It saves to {run.place}.' if run.place else ''}")
    return fleet


def _describe_attempt(
    context: LaunchContext, staged: StagedJob, variables: dict[str, str | None], last: Snapshot | None
) -> Attempt:
    run, pod, options = context.run, context.pod, context.options
    attempt = Attempt(
        number=len(run.attempts) + 1,
        pod=pod.name,
        workers=len(staged.commands),
        platform=options.platform,
        cpu_devices=options.cpu_devices,
        started=time.time(),
        variables=variables,
        project=pod.ref.project,
        zone=pod.ref.zone,
        machines=pod.machines,
        is_pod_ours=pod.is_ours,
        policy=Policy.model_validate(options.policy),
        seconds_before=last.elapsed_seconds if last else 0,
        **staged.recorded,
    )
    if recovery := options.recovery:
        attempt.is_pod_ours |= run.latest.is_on(pod.ref) and run.latest.is_pod_ours
        attempt.recovering_from, attempt.restarts_spent = recovery.cause, recovery.restarts_spent
        attempt.seconds_before = run.latest.seconds_before + attempt.started - run.latest.started
    return attempt
