"""Follow a run to its end, and fix what its pod cannot: a lost runner, a reboot or a preemption."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from podctl.deploy.progress import Progress
from podctl.notices import notify
from podctl.pods.pod import Pod
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef
from podctl.pods.registry import recovery_of
from podctl.remote.worker.coordination.hangs import Limits
from podctl.remote.worker.coordination.restarts import pause_after
from podctl.remote.worker.runner import hooks
from podctl.runs.jobs.catalog import job_of
from podctl.runs.jobs.launch import AutomaticResume, Options
from podctl.runs.records import presence
from podctl.runs.records.copies import EVENTS, LOG
from podctl.runs.records.record import Run, readable_runs
from podctl.runs.records.snapshot import Snapshot, furthest_worker
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.lease import Lease, LeaseLost
from podctl.runs.supervisor.pod_health import PodHealth
from podctl.runs.supervisor.policy import Hooks, settle_policy
from podctl.runs.supervisor.preparing import Announcer
from podctl.runs.supervisor.queue import ask_queue, queue_after
from podctl.runs.supervisor.resuming import start_next_attempt
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.variables import settle_variables
from trainer.spec.errors import FinalError, RequestError, UserError, WorkError
from trainer.spec.faults import is_passing

POD_TIMEOUT_SECONDS = 600
_SECONDS_BETWEEN_COPIES = 30
_SECONDS_BETWEEN_TRIES = 2
_SECONDS_TO_SAVE = 600
_SECONDS_ON_AN_UNUSABLE_POD = 3600  # of failing to start on the same machines, which are billed meanwhile


Show = Callable[[Callable[[], Snapshot]], Snapshot]  # calls its argument until the attempt has ended
OpenProgress = Callable[[], contextlib.AbstractContextManager[Progress]]


class _Stopped(Exception):
    pass


class NotResumed(WorkError):
    """The pod is ready, and the fault is this run's own."""

    def __init__(self, error: UserError, pod: PodRef) -> None:
        super().__init__(error.message, hint=error.hint)
        self.pod = pod


class Recovery:
    def __init__(
        self,
        supervisor: Supervisor,
        changes: Mapping[str, Any] | None = None,
        variables: Sequence[str] = (),
        pod_timeout: float = POD_TIMEOUT_SECONDS,
        asked_for: Collection[str] = (),
        refusals: dict[str, NotResumed] | None = None,
    ) -> None:
        """`changes` are to the run's `Policy`, and `variables` are as for `--env`.

        The runs in `asked_for` are brought back whatever their budgets. `refusals`, by run id, is shared
        by the runs that one command follows, so that it asks for no pod for a run that it has given up on.
        """
        self._asked_for, self._refusals = asked_for, {} if refusals is None else refusals
        self._moved_to: PodRef | None = None  # where the run before it in the queue has been brought back
        self.supervisor, self._watcher = supervisor, supervisor.watcher
        self._changes, self._variables, self._pod_timeout = changes or {}, variables, pod_timeout
        self._copied_at = time.monotonic()
        self._health = PodHealth(pod_timeout, self._tell)
        self._of_attempt: tuple[int, PodRecovery] | None = None
        self._unfinished: list[PodRecovery] = []  # These may have asked for a pod, and started no run on it.

    def check(self) -> None:
        """Raise now whatever would keep it from acting in the night, and warn of the rest."""
        run, watcher = self._watcher.run, self._watcher
        try:
            settle_variables(self._variables, run.latest.variables)
            job_of(run.latest).check_secrets(run)
            self.pod.prepare()
            if run.place and run.latest.zone and not watcher.run_folder():
                notify(f"Cannot read {run.place} from here, so watch this run from no other machine.")
        except UserError as error:  # A service may start before the network does.
            if error.exit_status == RequestError.exit_status:
                raise
            notify(error.message)
        if self.pod.caveat:
            notify(self.pod.caveat)

    @property
    def pod(self) -> PodRecovery:
        run, attempt = self._watcher.run, self._watcher.run.latest
        if self._of_attempt is None or self._of_attempt[0] != attempt.number:
            policy = settle_policy(run, attempt.pod_ref, job_of(attempt), self._changes)
            zones = [
                each.zone for each in reversed(run.attempts) if each.zone and each.is_on(attempt.pod_ref)
            ]
            pod = self._moved_to or attempt.pod_ref
            request = RecoveryRequest(
                run=run.key,
                run_id=run.id,
                folder=run.local_folder(attempt),
                machines=attempt.machines,
                may_replace=attempt.is_pod_ours or policy.recreate,
                earlier_zones=[*filter(None, [pod.zone]), *zones],
                fallback_zones=policy.fallback_zones,
                timeout=self._pod_timeout,
            )
            self._of_attempt = attempt.number, recovery_of(pod, request)
        return self._of_attempt[1]

    def follow(self, show: Show, open_progress: OpenProgress) -> Snapshot:
        """Returns how it ended. Unless it is asked for, one that may not be restarted is only shown."""
        run = self._watcher.run
        if not (self._may_run_twice(run) or run.latest.queue):
            return self._conclude(show(self.supervisor.update))
        with recording.marked_as_watched(run):
            while True:
                with contextlib.suppress(UserError):  # It is tried again when it is needed.
                    self.pod.prepare()
                ended = show(self._look)
                with open_progress() as progress:
                    if final := self._recover(ended, progress):
                        return final

    def _may_run_twice(self, run: Run) -> bool:
        return bool(run.latest.rules.max_restarts) or run.key in self._asked_for

    def _is_to_come_back(self, run: Run, ended: Snapshot) -> bool:
        return ended.is_recoverable and (self._may_run_twice(run) or not ended.has_started)

    def _is_awaited(self, run: Run, state: Snapshot) -> bool:
        return state.has_ended and self._is_to_come_back(run, state) and not presence.is_stopped(run)

    def _look(self) -> Snapshot:
        """The latest attempt as it is, after any housekeeping that is due."""
        watcher = self._watcher
        snapshot = self.supervisor.update_attempt()
        with contextlib.suppress(UserError):  # The pod may have been forgotten.
            if lost := self._health.loss_behind(snapshot, self.pod, watcher.run.latest):
                return self.supervisor.close_as_preempted(lost, lost.cause)
        if snapshot.has_ended:
            return snapshot
        with contextlib.suppress(UserError, OSError):  # Nothing here is worth the watch.
            self.supervisor.evict_frozen_runners(Limits(watcher.run.latest.rules.hang_seconds).absence)
            if snapshot.is_out_of_reach:
                if cause := self.pod.reason_to_give_up():
                    return self.supervisor.close_as_preempted(snapshot, cause)
            elif presence.is_stopped(watcher.run) and watcher.run.latest.recovering_from:
                watcher.connections.request_stop(_SECONDS_TO_SAVE)
            elif time.monotonic() - self._copied_at > _SECONDS_BETWEEN_COPIES:  # A lost pod takes its logs.
                self._copied_at = time.monotonic()
                self.supervisor.archive.refresh(LOG, range(watcher.run.latest.workers))
                self.supervisor.archive.refresh(EVENTS, [furthest_worker(snapshot)])
        return snapshot

    def _recover(self, ended: Snapshot, progress: Progress) -> Snapshot | None:
        """Returns None once the run is going again, whoever did that, and otherwise how it has ended."""
        run, final, pod = self._watcher.run, None, None
        if not self._is_to_come_back(run, ended):
            return self._conclude(ended)
        # In one order for every watcher, so that the first run's lease decides who replaces the pod.
        refusal: UserError | None = None
        rows = queue_after(run, ended)
        for number, (each, state) in enumerate(rows, 1):
            is_followed = any(self._is_awaited(*later) for later in rows[number:])
            if each.id != run.id:
                pod = self._bring_back_other(each, state, progress, pod, is_followed)
                continue
            try:
                final = self._bring_back(ended, progress, pod, is_followed)
                pod = pod if final else self._watcher.run.latest.pod_ref
            except NotResumed as error:  # It must not hold up the rest.
                refusal, pod = error, error.pod
            except UserError as error:
                refusal = error
                break
        self._give_up_unused_pods({each.key for each, _ in rows}, progress)
        if refusal:
            raise refusal
        return final

    def _give_up_unused_pods(self, keys: Collection[str], progress: Progress) -> None:
        """A pod that was asked for would be billed for nothing, if no run has come back on it."""

        def is_in_use(pod: Pod) -> bool:
            machines = set(pod.machines)
            if any(machines.intersection(run.latest.machines) for run in readable_runs()):
                return True
            with contextlib.suppress(UserError):  # A run of `keys` may still hold it, from its staging.
                queue = ask_queue(pod.ref)
                return bool(queue["waiting"]) or queue["holder"] not in (None, *keys)
            return False

        while self._unfinished:
            try:
                self._unfinished.pop().withdraw(progress.waiting, is_in_use)
            except UserError as error:
                name = self._watcher.run.latest.pod
                problem = f"{error.message} `podctl pod delete {name}` deletes the unused pod."
                progress.say(f"warning: {problem}")
                self._tell("undeleted", self._watcher.as_last_seen(), problem)

    def _bring_back_other(
        self, run: Run, state: Snapshot, progress: Progress, pod: PodRef | None, is_followed: bool
    ) -> PodRef | None:
        """Returns where the pod now is, as far as that is known."""
        if not state.has_ended:
            return pod if state.is_out_of_reach else run.latest.pod_ref
        if not self._is_awaited(run, state):
            return pod
        rules = self._watcher.run.latest.rules
        changes = {"recreate": rules.recreate, "fallback_zones": rules.fallback_zones}
        changes = {key: value for key, value in changes.items() if value} | dict(self._changes)
        variables = [text for text in self._variables if text.partition("=")[0] in run.latest.variables]
        own = [text for text in variables if run.latest.variables[text.partition("=")[0]] is None]
        with Supervisor(run) as supervisor:
            other = Recovery(supervisor, changes, own, self._pod_timeout, refusals=self._refusals)
            other._unfinished = self._unfinished
            try:
                final = other._bring_back(state, progress, pod, is_followed)
            except UserError as error:  # Its hooks have been told, and it can still be resumed.
                progress.say(f"{run.key} is not brought back. {error.with_hint}")
                return error.pod if isinstance(error, NotResumed) else pod
            return pod if final else supervisor.run.latest.pod_ref

    def _bring_back(
        self, ended: Snapshot, progress: Progress, pod: PodRef | None, is_followed: bool
    ) -> Snapshot | None:
        watcher = self._watcher
        if refusal := self._refusals.get(watcher.run.id):
            raise NotResumed(refusal, pod or refusal.pod)
        if pod and pod != watcher.run.latest.pod_ref:
            self._moved_to, self._of_attempt = pod, None
        self.supervisor.archive.complete(ended)
        number, lease = watcher.run.latest.number, Lease(watcher.run)
        for failures in itertools.count():
            try:
                with self._holding_lease(lease, ended, progress) as announcer:
                    self.supervisor.update_attempt()
                    if watcher.run.latest.number == number:
                        self._resume(ended, lease, announcer, is_first=not failures, is_followed=is_followed)
                break
            except _Stopped:
                return ended.ended_as("stopped", ended.cause)
            except LeaseLost as loss:
                progress.say(loss.message)
        self._moved_to = None
        return None

    @contextlib.contextmanager
    def _holding_lease(self, lease: Lease, ended: Snapshot, progress: Progress) -> Iterator[Announcer]:
        watcher, number = self._watcher, self._watcher.run.latest.number
        while True:
            try:
                if lease.take(watcher.run_folder()):
                    break
                state = "another watcher is at work"
            except FinalError:
                raise
            except (UserError, OSError) as error:
                state = getattr(error, "message", str(error))
                self._health.check_login(ended, self.pod)
            progress.waiting(watcher.run.key, state)
            time.sleep(_SECONDS_BETWEEN_TRIES)
            self.supervisor.catch_up()
            if presence.is_stopped(watcher.run) and watcher.run.latest.number == number:
                raise _Stopped
        check = functools.partial(self._check, lease)
        with contextlib.ExitStack() as stack:
            stack.callback(lease.release)
            self.supervisor.catch_up()
            announcer = Announcer(watcher.run.key, watcher.run.latest.pod, "recovering", progress, check)
            yield stack.enter_context(contextlib.closing(announcer))

    def _resume(
        self, ended: Snapshot, lease: Lease, progress: Announcer, *, is_first: bool, is_followed: bool
    ) -> None:
        watcher, attempt = self._watcher, self._watcher.run.latest
        is_preempted, cause = ended.state == "preempted", str(ended.cause)
        spent = attempt.rules.max_restarts - ended.restarts_left + (ended.has_started and not is_preempted)
        recovery = AutomaticResume(
            cause if ended.has_started else None, spent, functools.partial(self._check, lease)
        )
        options = Options(
            platform=attempt.platform,
            cpu_devices=attempt.cpu_devices,
            variables=self._variables,
            policy=self._changes,
            recovery=recovery,
            is_followed=is_followed,
        )
        pod, failing_since = None, dict[tuple[int, ...], float]()  # by the pod's machines
        pod_recovery = self.pod
        try:
            recovery.check()
            # Or a watcher elsewhere would find the pod gone, and think that its owner deleted it.
            watcher.from_folder(lambda folder: recording.upload_final(folder, attempt, ended))
            if is_first and ended.has_started:
                progress.say(
                    f"{watcher.run.key} {'was preempted' if is_preempted else 'lost a worker'}. {cause}"
                )
                self._tell("preempted" if is_preempted else "recovering", ended, cause)
            for failures in itertools.count():
                try:
                    pod = self._ready_pod(progress)
                    start_next_attempt(self.supervisor, ended, pod, options, progress)
                    return
                except (UserError, OSError) as error:
                    is_final = isinstance(error, LeaseLost | FinalError) or (
                        getattr(error, "exit_status", 0) == RequestError.exit_status
                    )
                    if not self._health.note_expired_login(error, ended) and is_final:
                        raise
                    if pod and pod.machines and not is_final and not is_passing(error):
                        since = failing_since.setdefault(tuple(pod.machines), time.monotonic())
                        if time.monotonic() - since >= _SECONDS_ON_AN_UNUSABLE_POD:
                            raise (
                                error if isinstance(error, UserError) else WorkError(f"{error}.")
                            ) from None
                    pod = None
                    self._pause(getattr(error, "message", str(error)), pause_after(failures), progress)
        except _Stopped:
            self._unfinished.append(pod_recovery)
            raise
        except LeaseLost:
            raise
        except UserError as error:
            self._unfinished.append(pod_recovery)
            self._tell("failed", ended, error.message)
            # The run has failed, though it is a request on its behalf that was refused.
            if not pod:
                raise WorkError(error.message, hint=error.hint) from None
            raise self._refusals.setdefault(watcher.run.id, NotResumed(error, pod.ref)) from None

    def _ready_pod(self, progress: Progress) -> Pod:
        pod = self.pod.ready_pod(progress.waiting)
        # A runner that was out of reach when the others ended still has its worker.
        with contextlib.suppress(UserError):
            if pod.machines == self._watcher.run.latest.machines:
                self._watcher.connections.request_stop(0)
                self._watcher.connections.evict()
        return pod

    def _pause(self, problem: str, seconds: float, progress: Progress) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            progress.waiting(self._watcher.run.key, f"{problem} Trying again.")
            time.sleep(min(seconds, _SECONDS_BETWEEN_TRIES))

    def _check(self, lease: Lease) -> None:
        lease.check()
        elsewhere = self._watcher.from_folder(lambda folder: folder.stopped_attempt())
        if presence.is_stopped(self._watcher.run, elsewhere or 0):
            raise _Stopped

    def _conclude(self, ended: Snapshot) -> Snapshot:
        self.supervisor.archive.complete(ended)
        return ended

    def _tell(self, event: str, ended: Snapshot, cause: str) -> None:
        run = self._watcher.run
        given, facts = (
            Hooks.of(run),
            hooks.notification(event, run.name, ended.pod, ended.step, ended.restarts, cause),
        )
        for problem in hooks.tell(given.webhook, given.notify, facts):
            notify(f"warning: {problem}")
