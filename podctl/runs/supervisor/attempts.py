"""Check, deploy and start attempts on one pod. Each starts on all workers or on none."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from podctl.deploy.deployment import deploy_uploader, describe_workers, uploader_command
from podctl.deploy.environment import forwarded_variables
from podctl.deploy.progress import Progress, wait_for_pod
from podctl.deploy.reservation import reserve, wait_until_free
from podctl.home import NAME_PATTERN
from podctl.pods.pod import Pod
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import (
    AttemptOrders,
    Deletion,
    EarlierTotals,
    Endpoint,
    Orders,
    TurnOrders,
)
from podctl.runs.jobs.job import Job
from podctl.runs.jobs.launch import DeployedJob, Launch, LaunchContext, Options
from podctl.runs.jobs.storage import outlives_pod
from podctl.runs.records.bundles import keep_bundle
from podctl.runs.records.record import Attempt, Policy, QueuePlace, Run
from podctl.runs.records.run_folder import encode_for_storage
from podctl.runs.records.secrets import resolve_variables
from podctl.runs.records.snapshot import Snapshot, final_snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.deletion import check_self_deletion, owed_deletion
from podctl.runs.supervisor.policy import Hooks, resolve_policy
from podctl.runs.supervisor.preparing import Cancelled
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import RequestError, WorkError, counted
from trainer.spec.storage.record_folder import RUN, attempt_name

MAX_WAITING = 128  # Each has an idle runner on every worker.
_SECONDS_TO_STORE, _POLL_SECONDS = 45, 0.1
_WAITING = {"state": "queued", "has_started": False, "is_recoverable": False, "workers": []} | dict.fromkeys(
    ("cause", "hint", "culprit", "exit_status")
)


class StartedRuns(NamedTuple):
    supervisors: list[Supervisor]  # One of them may have the open connections.
    pod: Pod
    variables: Sequence[str]  # the `--env` arguments, whose secrets are stored nowhere else


class NextAttempt(NamedTuple):
    launch: Launch
    context: LaunchContext
    last: Snapshot | None = None  # the previous attempt's last state
    close_last: Callable[[], object] = lambda: None
    after: Run | None = None  # the previous stage, which must succeed first


def resolve_options(run: Run, pod: Pod, job: Job, options: Options) -> Options:
    policy, hooks = resolve_policy(run, pod.ref, job, options.policy), Hooks.of(run, options.hooks)
    _variables(run, options)  # This refuses a wrong --env.
    return dataclasses.replace(
        options, policy=policy.model_dump(), hooks=hooks.model_dump(), cpu_devices=options.cpu_devices or 1
    )


@contextlib.contextmanager
def connected(pod: Pod, key: str, progress: Progress) -> Iterator["Starter"]:
    """Connect to the pod. After a success the connections stay open, for following the run."""
    wait_for_pod(pod, progress)
    fleet = Fleet(pod.workers())
    try:
        yield Starter(pod, fleet)
    except BaseException as error:
        fleet.close()
        if isinstance(error, Cancelled):
            wait_until_free(fleet.workers, key)
        pod.release()
        raise


class Starter:
    def __init__(self, pod: Pod, fleet: Fleet) -> None:
        self._pod, self.fleet, self.facts = pod, fleet, describe_workers(fleet)
        self.places: dict[str, str] = {}  # the folder of each deployed run, by the run's name
        self.queue = fleet.call_first(calls.list_queue)

    def start_all(self, attempts: Sequence[NextAttempt]) -> None:
        """Check all the attempts before deploying any, and deploy all before starting any."""
        first = attempts[0].context
        queued = [attempt.context.run for attempt in attempts if attempt.context.options.is_queued]
        self._check_room(len(queued))
        for attempt in attempts:
            with _naming_in_errors(attempt.context.run, is_one_of_many=len(attempts) > 1):
                attempt.launch.check(self.fleet, self.facts)
        wants_deletion = any(attempt.context.options.policy["on_finish"] == "delete" for attempt in attempts)
        if wants_deletion and not first.options.recovery:
            check_self_deletion(self._pod, self.fleet)
        if not first.options.is_queued:
            reserve(self.fleet, self._pod.name, first.run.key)
        unstarted: list[tuple[NextAttempt, DeployedJob]] = []
        try:
            for attempt in attempts:
                with _naming_in_errors(attempt.context.run, is_one_of_many=len(attempts) > 1):
                    unstarted.append((attempt, self._deploy(attempt.context, attempt.launch)))
            while unstarted:
                self._start(*unstarted[0], is_followed=len(unstarted) > 1 or first.options.is_followed)
                del unstarted[0]
        finally:
            for _, deployed in unstarted:
                deployed.undo()
        if not first.options.recovery:
            self._pod.remember_as_last()
        wait_until_stored(self.fleet, queued)

    def _check_room(self, count: int) -> None:
        if count and (waiting := len(self.queue["waiting"])) + count > MAX_WAITING:
            raise RequestError(
                f"The queue of {self._pod.name} holds {waiting} runs, and {count} more would pass its limit "
                f"of {MAX_WAITING}.",
                hint="Wait for some to start, or withdraw them with `podctl stop`.",
            )

    def _deploy(self, context: LaunchContext, launch: Launch) -> DeployedJob:
        variables, _ = _variables(context.run, context.options)
        # An install may need the user's variables too, but the agent must keep its own home.
        for_install = {name: value for name, value in variables.items() if name != "HOME"}
        for_install = forwarded_variables(self._pod) | for_install
        self.fleet.call(calls.set_variables, variables=for_install).require_all()
        # A queued run has not reserved the pod, so another run may have taken it since the last check.
        is_busy = context.options.is_queued and bool(self.fleet.call_first(calls.reserved_by))
        deployed = launch.deploy(self.fleet, self.facts, variables, is_pod_busy=is_busy)
        if settings := deployed.recorded["settings"]:
            self.places[context.run.name] = f"{settings['checkpoint']['dir']}/{context.run.name}"
        return deployed

    def _start(self, next_attempt: NextAttempt, deployed: DeployedJob, *, is_followed: bool) -> None:
        _, context, last, close_last, after = next_attempt
        run, options = context.run, context.options
        if options.recovery:
            options.recovery.check()
        attempt, hooks = _describe_attempt(context, deployed, last), Hooks.of(run, options.hooks)
        attempt.owed_deletion = (owed_deletion(run) or None) if options.recovery else None
        deletion, rescue = self._deletion_and_rescue(attempt, deployed, context.progress)
        ahead = self._enqueue(attempt, context) if options.is_queued else 0
        awaited, server = [*filter(None, [after]), *context.awaited], self._pod.metadata_server
        close_last()
        start(
            self.fleet,
            run,
            attempt,
            deployed,
            lambda run: attempt_orders(run, hooks, server, deletion, awaited, is_followed=is_followed),
            rescue,
        )
        hooks.keep(run)
        if deployed.storage_to_remember:
            self._pod.settings.storage = deployed.storage_to_remember
            self._pod.save()
        if options.is_queued:
            # Record that it has not started, in case the pod is lost before anyone polls the run.
            waiting = last or Snapshot.blank(run.key, attempt.pod, 0).with_changes(step=attempt.branch_step)
            recording.save_last_seen(run, waiting.with_changes(**_WAITING))
        message = f"Resumed {run.key}." if last and last.has_started else f"Started {run.key}."
        if ahead:
            message = f"Queued {run.key}, behind {counted(ahead, 'run')}."
        context.progress.say(f"{message} It saves to {run.place}." if run.place else message)

    def _deletion_and_rescue(
        self, attempt: Attempt, deployed: DeployedJob, progress: Progress
    ) -> tuple[Deletion | None, dict[int, list[str]] | None]:
        """Return the order to delete the pod, and each worker's command for copying its outputs first.

        A pod never gets the order without the commands.
        """
        deletes = attempt.rules.on_finish == "delete" or bool(attempt.owed_deletion)
        if not (deletes or self._pod.is_spot):
            return None, None
        storages = filter(None, [attempt.storage, attempt.owed_deletion])
        storage = next((folder for folder in storages if outlives_pod(self.fleet, folder)), None)
        if storage is None:
            return None, None
        uploaders = deployed.uploaders or deploy_uploader(self.fleet, self.facts, progress)
        rescue = {index: uploader_command(uploaders[index], "rescue", "save", storage) for index in uploaders}
        if not deletes:
            return None, rescue
        return Deletion(addresses=self._pod.deletion_urls(), is_owed=bool(attempt.owed_deletion)), rescue

    def _enqueue(self, attempt: Attempt, context: LaunchContext) -> int:
        """Queue the attempt last, or at its old rank in a recovery. Return how many runs are ahead."""
        queue = self.fleet.call_first(calls.list_queue)
        ranks, holder = [entry["rank"] for entry in queue["waiting"]], queue["holder"]
        last = max([time.time(), *(rank + 1 for rank in ranks)])
        rank = context.run.rank if context.options.recovery else last
        is_run = holder and holder != context.run.key and NAME_PATTERN.fullmatch(holder)
        running = 1 if holder else 0
        attempt.queue = QueuePlace(rank=rank, behind=holder if is_run else None, ahead=running + len(ranks))
        return running + sum(other < rank for other in ranks)


def wait_until_stored(fleet: Fleet, runs: Sequence[Run]) -> None:
    """Wait until the runs' ranks are in their storage, so that a preemption cannot lose the queue."""
    deadline = time.monotonic() + _SECONDS_TO_STORE
    for run in (run for run in runs if run.place):
        while time.monotonic() < deadline:
            reports = fleet.call_on([0], calls.inspect, attempt=run.remote_folder(run.latest, 0)).values
            state = reports[0]["state"] if reports and reports[0]["alive"] else None
            if not (state and state.get("is_waiting")) or state.get("stored_rank") == run.rank:
                break
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _naming_in_errors(run: Run, *, is_one_of_many: bool) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if not is_one_of_many:
            raise
        hint = f"{error.hint or ''}\nNone of the runs was queued.".strip()
        raise RequestError(f"{run.name}: {error.message}", hint=hint) from None


def _variables(run: Run, options: Options) -> tuple[dict[str, str], dict[str, str | None]]:
    return resolve_variables(options.variables, run.latest.variables if run.attempts else {})


def _describe_attempt(context: LaunchContext, deployed: DeployedJob, last: Snapshot | None) -> Attempt:
    run, pod, options = context.run, context.pod, context.options
    attempt = Attempt(
        number=len(run.attempts) + 1,
        pod=pod.name,
        workers=len(deployed.commands),
        platform=options.platform,
        cpu_devices=options.cpu_devices,
        started=time.time(),
        variables=_variables(run, options)[1],
        project=pod.ref.project,
        zone=pod.ref.zone,
        pod_kind=pod.ref.kind,
        machines=pod.machines,
        is_pod_ours=pod.is_ours,
        policy=Policy.model_validate(options.policy),
        seconds_before=last.elapsed_seconds if last else 0,
        **deployed.recorded,
    )
    if recovery := options.recovery:
        attempt.is_pod_ours |= run.latest.is_on(pod.ref) and run.latest.is_pod_ours
        attempt.recovering_from, attempt.restarts_spent = recovery.cause, recovery.restarts_spent
        if not run.latest.queue:  # A wait in the queue is not the run's time.
            attempt.seconds_before = run.latest.seconds_before + attempt.started - run.latest.started
    return attempt


def start(
    fleet: Fleet,
    run: Run,
    attempt: Attempt,
    deployed: DeployedJob,
    orders_for: Callable[[Run], AttemptOrders],
    rescue: Mapping[int, list[str]] | None = None,
) -> None:
    """Each runner joins worker 0's, and none starts its command until all have.

    `orders_for` is given the run once `attempt` is its latest. `rescue` has each worker's command for
    copying its outputs to the storage.
    """
    endpoint = Endpoint(host=fleet.workers[0].internal_address or "", port=0)
    shared: AttemptOrders

    def start_runner(agent: Agent) -> Endpoint:
        index = agent.worker.index
        command, files = deployed.commands[index]
        orders: Orders = {
            **shared,
            **endpoint,
            "worker": index,
            "command": command,
            "rescue": rescue[index] if rescue else None,
        }
        files = files | (record_files(run) if index == 0 else {})
        return agent.call(
            calls.start_runner, attempt=run.remote_folder(attempt, index), files=files, orders=orders
        )

    def discard_runner(agent: Agent) -> None:
        agent.call(calls.discard_runner, attempt=run.remote_folder(attempt, agent.worker.index))

    with recording.new_attempt(run, attempt):
        if deployed.bundle:
            keep_bundle(run, deployed.bundle)
        shared = orders_for(run)
        try:
            endpoint = fleet.each(start_runner, only=[0]).require_all()[0]
            fleet.each(start_runner, only=range(1, attempt.workers)).require_all()
        except BaseException as error:
            fleet.each(discard_runner)
            if isinstance(error, WorkError):
                message = f"{error.message}\nThe run was started on no worker."
                raise WorkError(message, hint=error.hint) from None
            raise


def attempt_orders(
    run: Run,
    hooks: Hooks,
    metadata_server: str | None,
    deletion: Deletion | None,
    after: Sequence[Run] = (),
    *,
    is_followed: bool = False,
) -> AttemptOrders:
    """Build the orders for the run's latest attempt. The runs in `after` must succeed before it starts."""
    attempt, rules = run.latest, run.latest.rules
    awaited = [other.folder_on_workers for other in after]
    return AttemptOrders(
        run=run.name,
        attempt=attempt.number,
        pod=attempt.pod,
        workers=attempt.workers,
        token=secrets.token_hex(16),
        hang_seconds=rules.hang_seconds,
        heartbeat_seconds=rules.heartbeat_seconds,
        max_restarts=rules.max_restarts,
        restarts_spent=attempt.restarts_spent,
        recovering_from=attempt.recovering_from,
        earlier=_earlier(run),
        webhook=hooks.webhook,
        notify=hooks.notify,
        is_in_cloud=attempt.pod_ref.is_in_cloud,
        metadata_server=metadata_server,
        deletion=deletion,
        turn=TurnOrders(rank=attempt.queue.rank, after=awaited) if attempt.queue else None,
        is_followed=is_followed,
    )


def _earlier(run: Run) -> EarlierTotals:
    last = final_snapshot(run, run.attempts[-2]) if len(run.attempts) > 1 else None
    if last is None:
        return EarlierTotals(loss_curve=[], training_seconds=0.0, restarts=0)
    restarts = last.restarts + 1 if run.latest.recovering_from else last.restarts
    return EarlierTotals(
        loss_curve=list(last.loss_curve), training_seconds=last.training_seconds, restarts=restarts
    )


def record_files(run: Run) -> dict[str, str]:
    """Return the files for worker 0 to store beside the checkpoints, which this machine may not reach."""
    files = {RUN: encode_for_storage(run)}
    for attempt in run.attempts[:-1]:
        if final := final_snapshot(run, attempt):
            files[f"{attempt_name(attempt.number)}/final.json"] = final.encode()
    return {name: content.decode() for name, content in files.items()}
