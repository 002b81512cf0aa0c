"""Follow several runs, each to its end, and bring a pod's queue back in order after a preemption."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podctl.deploy.progress import Progress
from podctl.pods.kind import PodRecovery
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.registry import recall_pod
from podctl.runs.records import presence
from podctl.runs.records.record import Run, readable_runs, runs_on_machines_of
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.deletion import owed_deletion, rescue_outputs
from podctl.runs.supervisor.queue import (
    ask_queue,
    first_to_follow,
    known_queue,
    may_continue,
    runs_to_recover,
)
from podctl.runs.supervisor.recovery import NotResumed, Recovery
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import poll_runs
from trainer.spec.errors import UserError

Show = Callable[[Callable[[], Snapshot]], Snapshot]  # calls its argument until the attempt has ended


@dataclass
class Follower:
    show_for: Callable[[Supervisor], Show]
    open_progress: Callable[[], contextlib.AbstractContextManager[Progress]]
    changes: Mapping[str, Any] = field(default_factory=dict)  # This and the next two go to `Recovery`.
    variables: Sequence[str] = ()
    pod_timeout: float = 600
    asked_for: Collection[str] = ()  # These runs are recovered even if they allow no restarts.
    # This holds, by ID, the runs that could not be resumed. No further pod is requested for them.
    _refusals: dict[str, NotResumed] = field(default_factory=dict)
    _unused_pods: list[PodRecovery] = field(default_factory=list)

    def check_first(self, runs: Sequence[Run]) -> tuple[Run | None, bool]:
        """Check the recovery of the first run that may go on. Return it, and whether its pod is spot."""
        for run in filter(may_continue, runs):
            with Supervisor(run) as supervisor:
                snapshot = supervisor.update_attempt()
                if snapshot.is_recoverable or not snapshot.has_ended:
                    recovery = self._recovery_of(supervisor)
                    recovery.check()
                    return run, recovery.pod.was_spot
        return None, False

    def follow(self, supervisors: Sequence[Supervisor], queues: Sequence[PodRef] = ()) -> Iterator[Snapshot]:
        """Yield each run's end, until the runs of `supervisors` have ended and each of `queues` is empty."""
        latest: dict[str, tuple[Recovery, Snapshot]] = {}  # by pod
        unfollowed = {supervisor.run.id: supervisor for supervisor in supervisors}
        taken = set(unfollowed)

        def runs_left() -> list[Run]:
            near = [supervisor.run for supervisor in supervisors]
            others = [run for pod in queues for run in known_queue(pod, near) if run.id not in taken]
            return [*(supervisor.run for supervisor in unfollowed.values()), *others]

        with contextlib.ExitStack() as marks:
            for run in filter(self._may_restart, runs_left()):
                marks.enter_context(recording.marked_as_watched(run))
            while runs := runs_left():
                run = first_to_follow(runs)
                taken.add(run.id)
                with unfollowed.pop(run.id, None) or Supervisor(run) as supervisor:
                    recovery = self._recovery_of(supervisor)
                    try:
                        ended = self._follow_one(supervisor, recovery)
                    except NotResumed as error:
                        if len(supervisors) == 1 and not supervisor.run.latest.queue:
                            raise
                        cause = f"its return to the pod: {error.message}"
                        ended = supervisor.as_last_seen().ended_as("failed", cause, error.hint)
                latest[supervisor.run.latest.pod] = recovery, ended
                yield ended
        for recovery, ended in latest.values():
            is_interrupted = ended.state == "preempted" and ended.has_started
            if not is_interrupted and (storage := owed_deletion(recovery.run)) is not None:
                with self.open_progress() as progress:
                    _delete_pod(recovery.run, recovery.pod, storage, progress)

    def _recovery_of(self, supervisor: Supervisor) -> Recovery:
        return Recovery(supervisor, self.changes, self.variables, self.pod_timeout, self._unused_pods)

    def _may_restart(self, run: Run) -> bool:
        return bool(run.latest.rules.max_restarts) or run.key in self.asked_for

    def _should_recover(self, run: Run, ended: Snapshot) -> bool:
        return ended.is_recoverable and (self._may_restart(run) or not ended.has_started)

    def _awaits_recovery(self, run: Run, state: Snapshot) -> bool:
        return state.has_ended and self._should_recover(run, state) and not presence.is_stopped(run)

    def _follow_one(self, supervisor: Supervisor, recovery: Recovery) -> Snapshot:
        """Return how the run ended. One that may not be restarted, and is in no queue, is only shown."""
        show = self.show_for(supervisor)
        if not (self._may_restart(supervisor.run) or supervisor.run.latest.queue):
            supervisor.archive(ended := show(supervisor.update))
            return ended
        with recording.marked_as_watched(supervisor.run):
            while True:
                with contextlib.suppress(UserError):  # A recovery tries this again.
                    recovery.pod.prepare()
                ended = show(recovery.poll)
                if not self._should_recover(supervisor.run, ended):
                    supervisor.archive(ended)
                    return ended
                with self.open_progress() as progress:
                    if final := self._recover_queue(recovery, ended, progress):
                        return final

    def _recover_queue(self, recovery: Recovery, ended: Snapshot, progress: Progress) -> Snapshot | None:
        """Bring back a run and those that it was queued with. Return the run's end, unless it goes on."""
        final, pod = None, None
        refusal: UserError | None = None
        # Every watcher uses the same order, so that the first run's lease decides who replaces the pod.
        rows = runs_to_recover(recovery.run, ended)
        for number, (run, state) in enumerate(rows, 1):
            is_followed = any(self._awaits_recovery(*later) for later in rows[number:])
            if run.id == recovery.run.id:
                try:
                    final = self._recover(recovery, ended, progress, pod, is_followed)
                    pod = pod if final else recovery.run.latest.pod_ref
                except NotResumed as error:  # It must not hold up the rest.
                    refusal, pod = error, error.pod
                except UserError as error:
                    refusal = error
                    break
            elif not (state.has_ended or state.is_out_of_reach):
                pod = run.latest.pod_ref
            elif self._awaits_recovery(run, state):
                pod = self._recover_other(run, recovery.run, state, progress, pod, is_followed)
        self._give_up_unused_pods(recovery, {run.key for run, _ in rows}, progress)
        if refusal:
            raise refusal
        return final

    def _recover(
        self, recovery: Recovery, ended: Snapshot, progress: Progress, pod: PodRef | None, is_followed: bool
    ) -> Snapshot | None:
        if refusal := self._refusals.get(recovery.run.id):
            raise NotResumed(refusal, pod or refusal.pod)
        try:
            return recovery.recover(ended, progress, pod, is_followed)
        except NotResumed as error:
            self._refusals[recovery.run.id] = error
            raise

    def _recover_other(
        self,
        run: Run,
        leader: Run,
        ended: Snapshot,
        progress: Progress,
        pod: PodRef | None,
        is_followed: bool,
    ) -> PodRef | None:
        """Recover `run` with the pod options of `leader`. Return where the pod now is, if that is known."""
        terms = leader.latest.rules.model_dump(include={"recreate", "fallback_zones"})
        changes = {key: value for key, value in terms.items() if value} | dict(self.changes)
        unstored = {name for name, value in run.latest.variables.items() if value is None}
        variables = [text for text in self.variables if text.partition("=")[0] in unstored]
        with Supervisor(run) as supervisor:
            recovery = Recovery(supervisor, changes, variables, self.pod_timeout, self._unused_pods)
            try:
                final = self._recover(recovery, ended, progress, pod, is_followed)
            except UserError as error:  # Its hooks have been called, and it can still be resumed.
                progress.say(f"{run.key} is not brought back. {error.with_hint}")
                return error.pod if isinstance(error, NotResumed) else pod
            return pod if final else supervisor.run.latest.pod_ref

    def _give_up_unused_pods(self, recovery: Recovery, keys: Collection[str], progress: Progress) -> None:
        """Delete each requested pod on which no run was recovered, since it would be billed for nothing."""

        def is_in_use(pod: Pod) -> bool:
            machines = set(pod.machines)
            if any(machines.intersection(run.latest.machines) for run in readable_runs()):
                return True
            with contextlib.suppress(UserError):  # A run of `keys` may still hold it, from its deployment.
                queue = ask_queue(pod.ref)
                return bool(queue["waiting"]) or queue["holder"] not in (None, *keys)
            return False

        while self._unused_pods:
            try:
                self._unused_pods.pop().withdraw(progress.waiting, is_in_use)
            except UserError as error:
                name = recovery.run.latest.pod
                problem = f"{error.message} `podctl pod delete {name}` deletes the unused pod."
                progress.say(f"warning: {problem}")
                recovery.report_undeleted_pod(problem)


def _delete_pod(run: Run, pod: PodRecovery, storage: str, progress: Progress) -> None:
    """Carry out `--on-finish delete`, which the pod may not be allowed to do itself."""
    named = run.latest.pod_ref
    is_in_use = any(not (now.has_ended or now.is_out_of_reach) for _, now in poll_runs(known_queue(named))[0])
    with contextlib.suppress(UserError):  # It may be deleting itself.
        is_in_use = is_in_use or any(ask_queue(named).values())
    if is_in_use:
        progress.say(f"{named.name} is deleted once its queue is empty.")
        return
    rescue_outputs(recall_pod(named), runs_on_machines_of(run), storage, progress)
    if pod.delete_pod(progress.waiting):
        progress.say(f"Deleted {named.name}.")
