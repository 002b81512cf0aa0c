"""Recover one run from the faults that its pod cannot handle: a lost runner, a reboot or a preemption."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from podctl.deploy.progress import Progress
from podctl.notices import notify
from podctl.pods.kind import PodRecovery, RecoveryRequest
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.registry import recovery_for
from podctl.remote.worker.coordination.coordinator import pause_after
from podctl.remote.worker.coordination.hangs import Limits
from podctl.remote.worker.runner import hooks
from podctl.runs.jobs.catalog import job_of
from podctl.runs.jobs.launch import AutomaticResume, Options
from podctl.runs.records import presence
from podctl.runs.records.record import EVENTS, LOG, Run
from podctl.runs.records.secrets import resolve_variables
from podctl.runs.records.snapshot import Snapshot, furthest_worker
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.lease import Lease, LeaseLost
from podctl.runs.supervisor.pod_health import PodHealth
from podctl.runs.supervisor.policy import Hooks, resolve_policy
from podctl.runs.supervisor.preparing import Announcer
from podctl.runs.supervisor.resuming import start_next_attempt
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import FinalError, RequestError, UserError, WorkError
from trainer.spec.faults import is_transient

_SECONDS_BETWEEN_COPIES = 30
_SECONDS_BETWEEN_TRIES = 2
_SECONDS_TO_SAVE = 600
_SECONDS_ON_AN_UNUSABLE_POD = 3600  # how long to retry on the same machines, which are billed meanwhile


class _Stopped(Exception):
    pass


class NotResumed(WorkError):
    """The pod is ready, but this run cannot start on it."""

    def __init__(self, error: UserError, pod: PodRef) -> None:
        super().__init__(error.message, hint=error.hint)
        self.pod = pod


class Recovery:
    def __init__(
        self,
        supervisor: Supervisor,
        changes: Mapping[str, Any],
        variables: Sequence[str],
        pod_timeout: float,
        unused_pods: list[PodRecovery],
    ) -> None:
        """`changes` override the run's `Policy`, and `variables` are `--env` arguments.

        A pod that the recovery may have requested, but started no run on, is added to `unused_pods`.
        """
        self._supervisor, self._unused_pods = supervisor, unused_pods
        self._changes, self._variables, self._pod_timeout = changes, variables, pod_timeout
        self._moved_to: PodRef | None = None  # the pod on which the previous run in the queue was recovered
        self._copied_at = time.monotonic()
        self._health = PodHealth(pod_timeout, self._tell)
        self._cached_pod: tuple[int, PodRecovery] | None = None

    @property
    def run(self) -> Run:
        return self._supervisor.run

    def check(self) -> None:
        """Raise now any error that would later prevent a recovery, and warn of lesser problems."""
        run = self.run
        try:
            resolve_variables(self._variables, run.latest.variables)
            job_of(run.latest).check_secrets(run)
            self.pod.prepare()
            if run.place and run.latest.zone and not self._supervisor.run_folder():
                notify(f"Cannot read {run.place} from here, so watch this run from no other machine.")
        except UserError as error:  # A service may start before the network does.
            if error.exit_status == RequestError.exit_status:
                raise
            notify(error.message)
        if self.pod.caveat:
            notify(self.pod.caveat)

    @property
    def pod(self) -> PodRecovery:
        run, attempt = self.run, self.run.latest
        if self._cached_pod is None or self._cached_pod[0] != attempt.number:
            policy = resolve_policy(run, attempt.pod_ref, job_of(attempt), self._changes)
            zones = [old.zone for old in reversed(run.attempts) if old.zone and old.is_on(attempt.pod_ref)]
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
            self._cached_pod = attempt.number, recovery_for(pod, request)
        return self._cached_pod[1]

    def poll(self) -> Snapshot:
        """Return the latest attempt's state. Also evict frozen runners and copy the logs, when due."""
        snapshot = self._supervisor.update_attempt()
        with contextlib.suppress(UserError):  # The pod may have been forgotten.
            if lost := self._health.detect_failure(snapshot, self.pod, self.run.latest):
                return self._supervisor.close_as_preempted(lost, lost.cause)
        if snapshot.has_ended:
            return snapshot
        with contextlib.suppress(UserError, OSError):  # No failure here may end the watcher.
            self._supervisor.evict_if_frozen_for(Limits(self.run.latest.rules.hang_seconds).absence)
            if snapshot.is_out_of_reach:
                if cause := self.pod.reason_to_give_up():
                    return self._supervisor.close_as_preempted(snapshot, cause)
            elif presence.is_stopped(self.run) and self.run.latest.recovering_from:
                self._supervisor.request_stop(_SECONDS_TO_SAVE)
            elif time.monotonic() - self._copied_at > _SECONDS_BETWEEN_COPIES:  # Logs are lost with a pod.
                self._copied_at = time.monotonic()
                self._supervisor.copy_files(LOG, range(self.run.latest.workers))
                self._supervisor.copy_files(EVENTS, [furthest_worker(snapshot)])
        return snapshot

    def recover(
        self, ended: Snapshot, progress: Progress, pod: PodRef | None, is_followed: bool
    ) -> Snapshot | None:
        """Return None once the run is going again, even through another watcher. Otherwise return its end.

        `pod` is where the pod now is, if that is known.
        """
        if pod and pod != self.run.latest.pod_ref:
            self._moved_to, self._cached_pod = pod, None
        self._supervisor.archive(ended)
        number, lease = self.run.latest.number, Lease(self.run)
        for failures in itertools.count():
            try:
                with self._holding_lease(lease, ended, progress) as announcer:
                    self._supervisor.update_attempt()
                    if self.run.latest.number == number:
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
        number = self.run.latest.number
        while True:
            try:
                if lease.take(self._supervisor.run_folder()):
                    break
                state = "another watcher is at work"
            except FinalError:
                raise
            except (UserError, OSError) as error:
                state = getattr(error, "message", str(error))
                self._health.check_login(ended, self.pod)
            progress.waiting(self.run.key, state)
            time.sleep(_SECONDS_BETWEEN_TRIES)
            self._supervisor.catch_up()
            if presence.is_stopped(self.run) and self.run.latest.number == number:
                raise _Stopped
        check = functools.partial(self._check, lease)
        with contextlib.ExitStack() as stack:
            stack.callback(lease.release)
            self._supervisor.catch_up()
            announcer = Announcer(self.run.key, self.run.latest.pod, "recovering", progress, check)
            yield stack.enter_context(contextlib.closing(announcer))

    def _resume(
        self, ended: Snapshot, lease: Lease, progress: Announcer, *, is_first: bool, is_followed: bool
    ) -> None:
        attempt = self.run.latest
        is_preempted, cause = ended.state == "preempted", str(ended.cause)
        spent = attempt.rules.max_restarts - ended.restarts_left
        if ended.has_started and not is_preempted:
            spent += 1
        check = functools.partial(self._check, lease)
        recovery = AutomaticResume(cause if ended.has_started else None, spent, check)
        options = Options(
            platform=attempt.platform,
            cpu_devices=attempt.cpu_devices,
            variables=self._variables,
            policy=self._changes,
            recovery=recovery,
            is_followed=is_followed,
        )
        failing_since: dict[tuple[int, ...], float] = {}  # by the pod's machines
        pod, pod_recovery = None, self.pod
        try:
            recovery.check()
            # Otherwise a watcher elsewhere would find the pod gone, and assume that its owner deleted it.
            self._supervisor.from_folder(lambda folder: recording.upload_final(folder, attempt, ended))
            if is_first and ended.has_started:
                what = "was preempted" if is_preempted else "lost a worker"
                progress.say(f"{self.run.key} {what}. {cause}")
                self._tell("preempted" if is_preempted else "recovering", ended, cause)
            for failures in itertools.count():
                try:
                    pod = self._ready_pod(progress)
                    start_next_attempt(self._supervisor, ended, pod, options, progress)
                    return
                except (UserError, OSError) as error:
                    problem = error if isinstance(error, UserError) else WorkError(f"{error}.")
                    is_refused = problem.exit_status == RequestError.exit_status
                    is_final = is_refused or isinstance(error, LeaseLost | FinalError)
                    if not self._health.note_expired_login(error, ended) and is_final:
                        raise
                    if pod and pod.machines and not is_final and not is_transient(error):
                        since = failing_since.setdefault(tuple(pod.machines), time.monotonic())
                        if time.monotonic() - since >= _SECONDS_ON_AN_UNUSABLE_POD:
                            raise problem from None
                    pod = None
                    self._pause(problem.message, pause_after(failures), progress)
        except _Stopped:
            self._unused_pods.append(pod_recovery)
            raise
        except LeaseLost:
            raise
        except UserError as error:
            self._unused_pods.append(pod_recovery)
            self._tell("failed", ended, error.message)
            # Even a refused request is reported as a failure of the run.
            if not pod:
                raise WorkError(error.message, hint=error.hint) from None
            raise NotResumed(error, pod.ref) from None

    def _ready_pod(self, progress: Progress) -> Pod:
        pod = self.pod.ready_pod(progress.waiting)
        # A runner that was out of reach when the others ended still occupies its worker.
        with contextlib.suppress(UserError):
            if pod.machines == self.run.latest.machines:
                self._supervisor.request_stop(0)
                self._supervisor.evict_frozen_runners()
        return pod

    def _pause(self, problem: str, seconds: float, progress: Progress) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            progress.waiting(self.run.key, f"{problem} Trying again.")
            time.sleep(min(seconds, _SECONDS_BETWEEN_TRIES))

    def _check(self, lease: Lease) -> None:
        lease.check()
        elsewhere = self._supervisor.from_folder(lambda folder: folder.stopped_attempt())
        if presence.is_stopped(self._supervisor.run, elsewhere or 0):
            raise _Stopped

    def report_undeleted_pod(self, problem: str) -> None:
        self._tell("undeleted", self._supervisor.as_last_seen(), problem)

    def _tell(self, event: str, ended: Snapshot, cause: str) -> None:
        targets = Hooks.of(self.run)
        facts = hooks.notification(event, self.run.name, ended.pod, ended.step, ended.restarts, cause)
        for problem in hooks.run_hooks(targets.webhook, targets.notify, facts):
            notify(f"warning: {problem}")
