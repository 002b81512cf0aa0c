"""Check, stage and start attempts on one pod, over one set of connections."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from podctl.deploy.environment import forwarded_variables
from podctl.deploy.progress import Progress, wait_for_pod
from podctl.deploy.reservation import reserve, wait_until_free
from podctl.deploy.stage import describe_workers
from podctl.deploy.uploader import stage_uploader, uploader_command
from podctl.home import NAME_PATTERN
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import Deletion
from podctl.runs.jobs.job import Job
from podctl.runs.jobs.launch import Launch, LaunchContext, Options, StagedJob
from podctl.runs.jobs.storage import outlives_pod
from podctl.runs.records.record import Attempt, Policy, QueuePlace, Run
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.deletion import check_self_deletion, owed_deletion
from podctl.runs.supervisor.policy import Hooks, settle_policy
from podctl.runs.supervisor.preparing import Cancelled
from podctl.runs.supervisor.start import attempt_orders, start
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.variables import settle_variables
from trainer.spec.errors import RequestError, counted

MAX_WAITING = 128  # Each has an idle runner on every worker.
_SECONDS_TO_STORE, _POLL_SECONDS = 45, 0.1
_WAITING = {"state": "queued", "has_started": False, "is_recoverable": False, "workers": []} | dict.fromkeys(
    ("cause", "hint", "culprit", "exit_status")
)


class Started(NamedTuple):
    supervisors: list[Supervisor]  # One of them may have the open connections.
    pod: Pod
    variables: Sequence[str]  # as for `--env`. The secret ones are kept nowhere else.


class NextAttempt(NamedTuple):
    launch: Launch
    context: LaunchContext
    last: Snapshot | None = None  # of the attempt before
    close_last: Callable[[], object] = lambda: None
    after: Run | None = None  # the stage that must have succeeded when its turn comes


def settled(run: Run, pod: Pod, job: Job, options: Options) -> Options:
    policy, hooks = settle_policy(run, pod.ref, job, options.policy), Hooks.of(run, options.hooks)
    settle_variables(options.variables, run.latest.variables if run.attempts else {})
    return dataclasses.replace(
        options, policy=policy.model_dump(), hooks=hooks.model_dump(), cpu_devices=options.cpu_devices or 1
    )


@contextlib.contextmanager
def connected(pod: Pod, key: str, progress: Progress) -> Iterator["Starter"]:
    """The connections stay open after a success, for watching."""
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
        self.places: dict[str, str] = {}  # of the runs that it has staged, by their names
        self.queue = fleet.call_on([0], calls.list_queue).require_all()[0]

    @property
    def is_pod_busy(self) -> bool:
        return bool(self.queue["holder"] or self.queue["waiting"])

    def start_all(self, attempts: Sequence[NextAttempt]) -> None:
        """None is staged until all are checked, and none is started until all are staged."""
        first = attempts[0].context
        self._check_room(sum(each.context.options.is_queued for each in attempts))
        for each in attempts:
            with _naming_in_errors(each.context.run, is_one_of_many=len(attempts) > 1):
                each.launch.check(self.fleet, self.facts)
        wants_deletion = any(each.context.options.policy["on_finish"] == "delete" for each in attempts)
        if wants_deletion and not first.options.recovery:
            check_self_deletion(self._pod, self.fleet)
        if not first.options.is_queued:
            reserve(self.fleet, self._pod.name, first.run.key)
        unstarted: list[tuple[NextAttempt, StagedJob]] = []
        try:
            for each in attempts:
                with _naming_in_errors(each.context.run, is_one_of_many=len(attempts) > 1):
                    unstarted.append((each, self._stage(each.context, each.launch)))
            while unstarted:
                self._start(*unstarted[0], is_followed=len(unstarted) > 1 or first.options.is_followed)
                del unstarted[0]
        finally:
            for _, staged in unstarted:
                staged.undo()
        if not first.options.recovery:
            self._pod.remember_as_last()
        wait_until_stored(
            self.fleet, [each.context.run for each in attempts if each.context.options.is_queued]
        )

    def _check_room(self, count: int) -> None:
        if count and (waiting := len(self.queue["waiting"])) + count > MAX_WAITING:
            raise RequestError(
                f"The queue of {self._pod.name} holds {waiting} runs, and {count} more would pass its limit "
                f"of {MAX_WAITING}.",
                hint="Wait for some to start, or withdraw them with `podctl stop`.",
            )

    def _stage(self, context: LaunchContext, launch: Launch) -> StagedJob:
        variables, _ = _variables(context)
        # An install may need the user's variables too, but the agent must keep its own home.
        for_staging = {name: value for name, value in variables.items() if name != "HOME"}
        self.fleet.call(
            calls.set_variables, variables=forwarded_variables(self._pod) | for_staging
        ).require_all()
        # The pod may have been taken since it was last asked, unless it is reserved.
        is_busy = context.options.is_queued and bool(
            self.fleet.call_on([0], calls.reserved_by).require_all()[0]
        )
        staged = launch.stage(self.fleet, self.facts, variables, is_pod_busy=is_busy)
        if settings := staged.recorded["settings"]:
            self.places[context.run.name] = f"{settings['checkpoint']['dir']}/{context.run.name}"
        return staged

    def _start(self, next_attempt: NextAttempt, staged: StagedJob, *, is_followed: bool) -> None:
        _, context, last, close_last, after = next_attempt
        run, options = context.run, context.options
        if options.recovery:
            options.recovery.check()
        attempt, hooks = _describe_attempt(context, staged, last), Hooks.of(run, options.hooks)
        attempt.owed_deletion = (owed_deletion(run) or None) if options.recovery else None
        deletion, rescue = self._prepare_for_pods_end(attempt, staged, context.progress)
        ahead = self._take_place(attempt, context) if options.is_queued else 0
        awaited, server = [*filter(None, [after]), *context.awaited], self._pod.metadata_server
        close_last()
        start(
            self.fleet,
            run,
            attempt,
            staged,
            lambda run: attempt_orders(run, hooks, server, deletion, awaited, is_followed=is_followed),
            rescue,
        )
        hooks.keep(run)
        if staged.storage_to_remember:
            self._pod.settings.storage = staged.storage_to_remember
            self._pod.save()
        if options.is_queued:
            # So that it is known not to have started, even if nobody looks before the pod is lost.
            waiting = last or Snapshot.blank(run.key, attempt.pod, 0).with_changes(step=attempt.branch_step)
            recording.save_last_seen(run, waiting.with_changes(**_WAITING))
        news = f"Resumed {run.key}." if last and last.has_started else f"Started {run.key}."
        if ahead:
            news = f"Queued {run.key}, behind {counted(ahead, 'run')}."
        context.progress.say(f"{news} It saves to {run.place}." if run.place else news)

    def _prepare_for_pods_end(
        self, attempt: Attempt, staged: StagedJob, progress: Progress
    ) -> tuple[Deletion | None, dict[int, list[str]] | None]:
        """The order to delete the pod, and each worker's command for copying its outputs before the pod goes.

        A pod never gets the order without the commands.
        """
        deletes = attempt.rules.on_finish == "delete" or bool(attempt.owed_deletion)
        storages = (
            filter(None, [attempt.storage, attempt.owed_deletion]) if deletes or self._pod.is_spot else ()
        )
        storage = next((each for each in storages if outlives_pod(self.fleet, each)), None)
        if storage is None:
            return None, None
        tools = staged.tools or stage_uploader(self.fleet, self.facts, progress)
        rescue = {index: uploader_command(each, "rescue", "save", storage) for index, each in tools.items()}
        if not deletes:
            return None, rescue
        return Deletion(addresses=self._pod.deletion_urls(), is_owed=bool(attempt.owed_deletion)), rescue

    def _take_place(self, attempt: Attempt, context: LaunchContext) -> int:
        """At the end or, for a run that is brought back, where it was. Returns how many are ahead."""
        queue = self.fleet.call_on([0], calls.list_queue).require_all()[0]
        ranks, holder = [each["rank"] for each in queue["waiting"]], queue["holder"]
        rank = (
            context.run.rank
            if context.options.recovery
            else max([time.time(), *(each + 1 for each in ranks)])
        )
        is_run = holder and holder != context.run.key and NAME_PATTERN.fullmatch(holder)
        attempt.queue = QueuePlace(
            rank=rank, behind=holder if is_run else None, ahead=bool(holder) + len(ranks)
        )
        return bool(holder) + sum(each < rank for each in ranks)


def wait_until_stored(fleet: Fleet, runs: Sequence[Run]) -> None:
    """Their ranks, beside the checkpoints, so that a preemption right after this command loses nothing."""
    deadline = time.monotonic() + _SECONDS_TO_STORE
    for run in (run for run in runs if run.place):
        while time.monotonic() < deadline:
            found = fleet.call_on([0], calls.inspect, attempt=run.remote_folder(run.latest, 0)).values
            state = found[0]["state"] if found and found[0]["alive"] else None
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


def _variables(context: LaunchContext) -> tuple[dict[str, str], dict[str, str | None]]:
    run = context.run
    return settle_variables(context.options.variables, run.latest.variables if run.attempts else {})


def _describe_attempt(context: LaunchContext, staged: StagedJob, last: Snapshot | None) -> Attempt:
    run, pod, options = context.run, context.pod, context.options
    attempt = Attempt(
        number=len(run.attempts) + 1,
        pod=pod.name,
        workers=len(staged.commands),
        platform=options.platform,
        cpu_devices=options.cpu_devices,
        started=time.time(),
        variables=_variables(context)[1],
        project=pod.ref.project,
        zone=pod.ref.zone,
        pod_kind=pod.ref.kind,
        machines=pod.machines,
        is_pod_ours=pod.is_ours,
        policy=Policy.model_validate(options.policy),
        seconds_before=last.elapsed_seconds if last else 0,
        **staged.recorded,
    )
    if recovery := options.recovery:
        attempt.is_pod_ours |= run.latest.is_on(pod.ref) and run.latest.is_pod_ours
        attempt.recovering_from, attempt.restarts_spent = recovery.cause, recovery.restarts_spent
        if not run.latest.queue:  # A wait in the queue is not the run's time.
            attempt.seconds_before = run.latest.seconds_before + attempt.started - run.latest.started
    return attempt
