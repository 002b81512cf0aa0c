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

if TYPE_CHECKING:  # `status` must not import the SSH libraries or the recipe's schema.
    from podctl.runs.jobs.launch import Launch, LaunchContext
    from trainer.spec.recipe.loader import RecipeDraft

DEFAULT_RESTARTS = 50

UnpackBundle = Callable[[], Path | None]  # unpacks the last attempt's bundle, and returns its folder


class Job(abc.ABC):
    default_restarts: int
    has_dashboard: bool  # Otherwise there is only its output to follow.

    def check_heartbeat(self) -> None:  # noqa: B027
        """Raise unless `--heartbeat` applies."""

    def check_can_profile(self, run: Run) -> None:  # noqa: B027
        """Raise unless the job can be profiled."""

    def check_secrets(self, run: Run) -> None:  # noqa: B027
        """Raise if this machine lacks a part of the run that may be secret, and so is not in its storage."""

    def check_overrides(self, run: Run, overrides: Sequence[str]) -> None:  # noqa: B027
        """Raise if the run cannot be resumed with these changes."""

    @abc.abstractmethod
    def resume(self, context: "LaunchContext", last: Snapshot, unpack: UnpackBundle) -> "Launch": ...

    @abc.abstractmethod
    def has_begun(self, state: RunnerState) -> bool:
        """Return whether a worker counts as running, and no longer as starting."""

    @abc.abstractmethod
    def figures(
        self, attempt: Attempt, states: States, earlier: Snapshot, *, goodput: float | None
    ) -> dict[str, Any]:
        """Return the fields of a `Snapshot` that depend on the kind of job. They must include `steps`."""

    def input_wait_seconds(self, step_event: Mapping[str, Any]) -> float | None:
        return None

    def describe_unsaved_work(self, snapshot: Snapshot) -> str | None:
        return None

    def exit_status(self, culprit: Outcome) -> int:
        return 1


class NewJob(NamedTuple):
    job: Job
    source: Path  # the recipe or script that the run is named after
    launch: Callable[["LaunchContext"], "Launch"]
    # This takes the names of the hardware sections, and returns a job for each stage of the recipe.
    stages: Callable[[Sequence[str]], "dict[str, NewJob]"] | None = None
    draft: "RecipeDraft | None" = None  # None for the user's own program
