"""All that differs between the bundled trainer and the user's own program, on the control node."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from podctl.remote.worker.protocol.state import RunnerState
from podctl.remote.worker.protocol.verdict import Outcome
from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.runner_state import States
from podctl.runs.records.snapshot import Snapshot

if TYPE_CHECKING:  # `status` does without the SSH libraries and the recipe's schema.
    from podctl.runs.jobs.launch import Launch, LaunchContext
    from trainer.spec.recipe.loader import RecipeDraft

DEFAULT_RESTARTS = 50

UnpackBundle = Callable[[], Path | None]  # the last attempt's, from the run's folder


class Job(abc.ABC):
    default_restarts: int
    has_dashboard: bool  # Otherwise there is only its output to follow.

    def check_heartbeat(self) -> None:  # noqa: B027
        """Raise unless `--heartbeat` applies."""

    def check_can_profile(self, run: Run) -> None:  # noqa: B027
        """Raise unless it can be asked for a trace."""

    def check_secrets(self, run: Run) -> None:  # noqa: B027
        """Raise if this machine lacks a part of the run that may be secret, and so is not in its storage."""

    def check_overrides(self, run: Run, overrides: Sequence[str]) -> None:  # noqa: B027
        """Raise for a change that the run cannot go on with, before anything is touched."""

    @abc.abstractmethod
    def resume(self, context: "LaunchContext", last: Snapshot, unpack: UnpackBundle) -> "Launch": ...

    @abc.abstractmethod
    def has_begun(self, state: RunnerState) -> bool:
        """Whether a worker counts as running, and no longer as starting."""

    @abc.abstractmethod
    def figures(
        self, attempt: Attempt, states: States, earlier: Snapshot, *, goodput: float | None
    ) -> dict[str, Any]:
        """The fields of a `Snapshot` that only this job can give. `steps` is one."""

    def input_wait_seconds(self, step: Mapping[str, Any]) -> float | None:
        """Of a `step` event."""
        return None

    def lost_by_stop(self, snapshot: Snapshot) -> str | None:
        return None

    def exit_status(self, culprit: Outcome) -> int:
        return 1


class NewJob(NamedTuple):
    """What `launch` is given."""

    job: Job
    source: Path  # which the run is named after
    launch: Callable[["LaunchContext"], "Launch"]
    # From the names of the hardware sections to a job for each stage, if it may have any.
    stages: Callable[[Sequence[str]], "dict[str, NewJob]"] | None = None
    draft: "RecipeDraft | None" = None  # None for the user's own program
