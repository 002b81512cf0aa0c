"""Follow several runs, each to its end: those of one launch, or a pod's whole queue."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podctl.deploy.progress import Progress
from podctl.pods.reference import PodRef
from podctl.pods.registry import recall_pod
from podctl.runs.records.record import Run, runs_on_machines_of
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.deletion import owed_deletion, rescue_outputs
from podctl.runs.supervisor.queue import ask_queue, foremost, known_queue
from podctl.runs.supervisor.recovery import POD_TIMEOUT_SECONDS, NotResumed, OpenProgress, Recovery, Show
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.runs.supervisor.survey import look_at
from trainer.spec.errors import UserError


@dataclass
class Follower:
    show_for: Callable[[Supervisor], Show]
    open_progress: OpenProgress
    changes: Mapping[str, Any] = field(default_factory=dict)  # These four are as for `Recovery`.
    variables: Sequence[str] = ()
    pod_timeout: float = POD_TIMEOUT_SECONDS
    asked_for: Collection[str] = ()
    current: Recovery | None = None
    refusals: dict[str, NotResumed] = field(default_factory=dict)

    def recovery_of(self, supervisor: Supervisor) -> Recovery:
        return Recovery(
            supervisor, self.changes, self.variables, self.pod_timeout, self.asked_for, self.refusals
        )

    def follow(self, supervisors: Sequence[Supervisor], queues: Sequence[PodRef] = ()) -> Iterator[Snapshot]:
        """Gives each run's end, until its own runs have ended and each of `queues` is empty."""
        followed: set[str] = set()
        latest: dict[str, tuple[Recovery, Snapshot]] = {}  # by pod
        with contextlib.ExitStack() as marks:
            for run in [each.run for each in supervisors if self._would_bring_back(each.run)]:
                marks.enter_context(recording.marked_as_watched(run))
            for supervisor in self._in_turn(supervisors, queues, followed, marks):
                followed.add(supervisor.run.id)
                with supervisor:
                    self.current = self.recovery_of(supervisor)
                    try:
                        ended = self.current.follow(self.show_for(supervisor), self.open_progress)
                    except NotResumed as error:
                        if len(supervisors) == 1 and not supervisor.run.latest.queue:
                            raise
                        cause = f"its return to the pod: {error.message}"
                        ended = supervisor.watcher.as_last_seen().ended_as("failed", cause, error.hint)
                latest[supervisor.run.latest.pod] = self.current, ended
                yield ended
        for recovery, ended in latest.values():
            is_interrupted = ended.state == "preempted" and ended.has_started
            if not is_interrupted and (storage := owed_deletion(recovery.supervisor.run)) is not None:
                with self.open_progress() as progress:
                    _delete_pod(recovery, storage, progress)

    def _would_bring_back(self, run: Run) -> bool:
        return bool(run.latest.rules.max_restarts) or run.key in self.asked_for

    def _in_turn(
        self,
        own: Sequence[Supervisor],
        queues: Sequence[PodRef],
        followed: set[str],
        marks: contextlib.ExitStack,
    ) -> Iterator[Supervisor]:
        def others() -> list[Run]:
            taken = followed | {each.run.id for each in own}
            near = [each.run for each in own]
            return [run for pod in queues for run in known_queue(pod, near) if run.id not in taken]

        for run in filter(self._would_bring_back, others()):
            marks.enter_context(recording.marked_as_watched(run))
        by_id = {each.run.id: each for each in own}
        while runs := [*(each.run for each in own if each.run.id not in followed), *others()]:
            run = foremost(runs)
            yield by_id.get(run.id) or Supervisor(run)


def _delete_pod(recovery: Recovery, storage: str, progress: Progress) -> None:
    """For `--on-finish delete`, which the pod may not be allowed to carry out itself."""
    run = recovery.supervisor.run
    named = run.latest.pod_ref
    is_in_use = any(not (now.has_ended or now.is_out_of_reach) for _, now in look_at(known_queue(named))[0])
    with contextlib.suppress(UserError):  # It may be deleting itself.
        is_in_use = is_in_use or any(ask_queue(named).values())
    if is_in_use:
        progress.say(f"{named.name} is deleted once its queue is empty.")
        return
    rescue_outputs(recall_pod(named), runs_on_machines_of(run), storage, progress)
    if recovery.pod.delete_pod(progress.waiting):
        progress.say(f"Deleted {named.name}.")
