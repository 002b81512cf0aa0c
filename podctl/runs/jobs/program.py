"""The user's own program: `launch -- CMD`."""

from typing import TYPE_CHECKING, Any

from podctl.remote.worker.protocol.state import RunnerState
from podctl.runs.jobs.events import UserEventFormat
from podctl.runs.jobs.job import Job, UnpackBundle
from podctl.runs.records.record import Attempt, Run, UserProgram
from podctl.runs.records.runner_state import States
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.runs.jobs.launch import Launch, LaunchContext


class ProgramJob(Job):
    default_restarts = 0  # A program that was not written to be run twice must not be, unasked.
    events, has_dashboard = UserEventFormat(), False

    def __init__(self, program: UserProgram) -> None:
        self._program = program

    def check_can_profile(self, run: Run) -> None:
        raise RequestError(f"{run.key} runs your own program, and only the trainer can be asked for a trace.")

    def launch(self, context: "LaunchContext") -> "Launch":
        from podctl.runs.jobs.program_launch import ProgramLaunch

        return ProgramLaunch(self._program, context)

    def resume(self, context: "LaunchContext", last: Snapshot, unpack: UnpackBundle) -> "Launch":
        if last.state == "succeeded":
            raise RequestError(
                f"{context.run.key} has already succeeded.", hint="Launch it again as a new run."
            )
        return self.launch(context)

    def has_begun(self, state: RunnerState) -> bool:
        return bool("step" in state.get("latest", {}) or state.get("pid") or state.get("outcome"))

    def figures(
        self, attempt: Attempt, states: States, earlier: Snapshot, *, goodput: float | None
    ) -> dict[str, Any]:
        return {"steps": 0}
