"""A run's state at one moment, worked out from what each worker's runner last wrote."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from podctl.home import Stored
from podctl.runs.record import Run
from trainer.spec.errors import RequestError

State = Literal["starting", "running", "stalled", "stopped", "succeeded", "failed", "preempted"]
ENDED = ("stopped", "succeeded", "failed", "preempted")

_VANISHED = "its runner ended without a word: it was killed, or the machine restarted."


class WorkerStatus(BaseModel):
    worker: int
    state: State | Literal["unreachable"]
    phase: str | None = None
    step: int = 0
    loss: float | None = None
    tokens_per_second: float | None = None
    input_wait_seconds: float | None = None
    pid: int | None = None
    detail: str | None = None


class Snapshot(Stored):
    """Its fields are those of `status --json`."""

    run: str
    pod: str
    state: State
    step: int
    steps: int  # 0 for the user's own program
    loss: float | None
    held_out_loss: float | None
    tokens_per_second: float | None
    checkpoint_step: int | None
    checkpoint: str | None
    skipped_records: int = 0  # as of the last save
    notes: tuple[str, ...] = ()  # what the trainer found worth saying about the data
    restarts: int = 0  # automatic ones; podctl makes none
    cause: str | None = None
    hint: str | None = None
    exit_status: int | None = None
    workers: list[WorkerStatus]

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


def assess(
    run: Run,
    reports: Mapping[int, Any],
    unreachable: Mapping[int, str],
    earlier: Snapshot | None,
    is_starting: bool,
) -> Snapshot:
    """`reports` come from the agents' `inspect`. `earlier` supplies what this attempt lacks so far."""
    states = {index: report["state"] or {} for index, report in reports.items()}
    verdict = next((state["verdict"] for state in states.values() if state.get("verdict")), None)
    has_ended = bool(reports) and not is_starting and not any(report["alive"] for report in reports.values())
    if has_ended and verdict is None:
        verdict = {"state": "failed", "culprit": {"worker": min(reports), "message": _VANISHED}}
    culprit = verdict["culprit"] if verdict else None

    def newest(kind: str) -> dict[str, Any]:
        events = [state["latest"][kind] for state in states.values() if kind in state.get("latest", {})]
        return max(events, key=lambda event: event.get("step", 0), default={})

    resumed_from = (earlier.checkpoint_step or 0) if earlier else 0
    is_own = run.latest.program is not None
    workers = [
        _worker_status(index, reports[index], verdict, resumed_from, is_own)
        if index in reports
        else WorkerStatus(worker=index, state="unreachable", detail=unreachable.get(index))
        for index in range(run.latest.workers)
    ]
    step, saved = newest("step"), newest("checkpoint")
    has_begun = step or (
        is_own and any(state.get("pid") or state.get("outcome") for state in states.values())
    )
    snapshot = Snapshot(
        run=run.name,
        pod=run.latest.pod,
        state=verdict["state"] if verdict and has_ended else "running" if has_begun else "starting",
        step=max((worker.step for worker in workers if worker.worker in reports), default=resumed_from),
        steps=0 if is_own else run.latest.settings["train"]["steps"],
        loss=step.get("loss"),
        held_out_loss=newest("held_out").get("loss", earlier and earlier.held_out_loss),
        tokens_per_second=step.get("tokens_per_second"),
        checkpoint_step=saved.get("step", earlier and earlier.checkpoint_step),
        checkpoint=saved.get("path", earlier and earlier.checkpoint),
        skipped_records=newest("data").get("skipped_records", earlier.skipped_records if earlier else 0),
        notes=newest("notes").get("notes", earlier.notes if earlier else ()),
        workers=workers,
    )
    if not reports:
        snapshot.state, snapshot.cause = "stalled", "No worker can be reached, so the run's state is unknown."
    elif culprit:
        snapshot.cause, snapshot.hint = (
            f"worker {culprit['worker']}: {culprit['message']}",
            culprit.get("hint"),
        )
    elif snapshot.state == "stopped" and not is_own and snapshot.step > (snapshot.checkpoint_step or 0):
        snapshot.cause = f"It was ended before it could save step {snapshot.step}."
    if snapshot.has_ended:
        was_refused = not is_own and culprit and culprit.get("exit_code") == RequestError.exit_status
        snapshot.exit_status = 0 if not culprit else RequestError.exit_status if was_refused else 1
    return snapshot


def _worker_status(index: int, report: Any, verdict: Any, resumed_from: int, is_own: bool) -> WorkerStatus:
    state = report["state"] or {}
    latest = state.get("latest", {})
    step = latest.get("step", {})
    status = WorkerStatus(
        worker=index,
        state="running" if step or (is_own and (state.get("pid") or state.get("outcome"))) else "starting",
        step=(step or latest.get("start", {})).get("step", resumed_from),
        loss=step.get("loss"),
        tokens_per_second=step.get("tokens_per_second"),
        input_wait_seconds=None if is_own else step.get("input_wait_seconds"),
    )
    if report["alive"] and not state.get("verdict"):
        status.pid = state.get("pid")
        status.phase = "exited" if state.get("outcome") else latest.get("phase", {}).get("phase")
    elif verdict and verdict["culprit"]:
        is_culprit = verdict["culprit"]["worker"] == index
        status.state = "failed" if is_culprit or not state.get("verdict") else "stopped"
    elif verdict:
        status.state = verdict["state"]
    elif state:
        status.state, status.detail = "failed", _VANISHED
    return status
