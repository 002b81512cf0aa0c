"""Follow several runs, each to its end: those of one launch, or a pod's whole queue."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podctl.pods.reference import PodRef
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.queue import foremost, known_queue
from podctl.runs.supervisor.recovery import POD_TIMEOUT_SECONDS, NotResumed, OpenProgress, Recovery, Show
from podctl.runs.supervisor.supervisor import Supervisor


@dataclass
class Follower:
    show_for: Callable[[Supervisor], Show]
    open_progress: OpenProgress
    changes: Mapping[str, Any] = field(default_factory=dict)  # These four are as for `Recovery`.
    variables: Sequence[str] = ()
    pod_timeout: float = POD_TIMEOUT_SECONDS
    asked_for: Collection[str] = ()
    current: Recovery | None = None

    def recovery_of(self, supervisor: Supervisor) -> Recovery:
        return Recovery(supervisor, self.changes, self.variables, self.pod_timeout, self.asked_for)

    def follow(self, supervisors: Sequence[Supervisor], queues: Sequence[PodRef] = ()) -> Iterator[Snapshot]:
        """Gives each run's end, until its own runs have ended and each of `queues` is empty."""
        followed: set[str] = set()
        deletions: set[str] = set()  # of pods
        latest: dict[str, Recovery] = {}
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
                attempt = supervisor.run.latest
                latest[attempt.pod] = self.current
                if ended.state == "succeeded" and attempt.rules.on_finish == "delete":
                    deletions.add(attempt.pod)
                elif ended.has_started and (
                    ended.state in ("stopped", "preempted") or supervisor.run.is_saved_on_pod
                ):
                    deletions.discard(attempt.pod)
                yield ended
        for pod in deletions:
            with self.open_progress() as progress:
                latest[pod].delete_pod(progress)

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
