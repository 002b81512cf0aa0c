"""From what each worker's runner last wrote to a snapshot."""

import functools
import json
import statistics
from collections.abc import Mapping
from typing import Any

from podctl.remote.worker.hangs import Limits
from podctl.remote.worker.verdict import describe
from podctl.runs.record import Attempt, Run
from podctl.runs.scores import scores_in
from podctl.runs.snapshot import Restart, Snapshot, WorkerStatus
from trainer.spec.errors import RequestError
from trainer.spec.post_training import TASK_METRICS

Reports = Mapping[int, Any]  # from the agents' `inspect`
_States = Mapping[int, dict[str, Any]]

_VANISHED = "its runner ended without a word: it was killed, or the machine restarted."
_COUNTS_OF_DATA = ("skipped_records", "left_out_examples", "truncated_examples")
_MOST_CAUSES = 100
_STRAGGLING_SHARE = 0.25  # of a step: a worker's own time beyond the others'


def assess(
    run: Run, reports: Reports, unreachable: Mapping[int, str], earlier: Snapshot | None, is_starting: bool
) -> Snapshot:
    """`earlier` supplies what this attempt lacks so far."""
    attempt = run.latest
    earlier = earlier or Snapshot.blank(run.key, attempt.pod, 0)
    states = {index: report["state"] or {} for index, report in reports.items()}
    verdict = verdict_in(reports)
    has_ended = bool(reports) and not is_starting and not any(report["alive"] for report in reports.values())
    if has_ended and verdict is None:
        verdict = {
            "state": "failed",
            "culprit": {"worker": min(reports), "message": _VANISHED},
            "is_lost": True,
        }
    resumed_from, is_own = earlier.checkpoint_step or 0, attempt.program is not None
    workers = [
        _worker_status(index, reports[index], verdict, resumed_from, is_own)
        if index in reports
        else WorkerStatus(worker=index, state="unreachable", detail=unreachable.get(index))
        for index in range(attempt.workers)
    ]
    step, saved = _newest(states, "step"), _newest(states, "checkpoint")
    snapshot = Snapshot(
        run=run.key,
        pod=attempt.pod,
        state="running" if any(_has_begun(state, is_own) for state in states.values()) else "starting",
        step=max((worker.step for worker in workers if worker.worker in reports), default=resumed_from),
        steps=0 if is_own else attempt.settings["train"]["steps"],
        loss=step.get("loss"),
        held_out_loss=_newest(states, "held_out").get("loss", earlier.held_out_loss),
        tokens_per_second=step.get("tokens_per_second"),
        checkpoint_step=saved.get("step", earlier.checkpoint_step),
        checkpoint=saved.get("path", earlier.checkpoint),
        task_metrics={}
        if is_own
        else earlier.task_metrics | _task_metrics(step, _newest(states, "held_out")),
        **{name: _newest(states, "data").get(name, getattr(earlier, name)) for name in _COUNTS_OF_DATA},
        scores=tuple(scores_in(_newest(states, "scores"))) or earlier.scores,
        notes=_newest(states, "notes").get("notes", earlier.notes),
        warnings=tuple(
            dict.fromkeys(line for state in states.values() for line in state.get("warnings", ()))
        ),
        stragglers=find_stragglers(workers),
        workers=workers,
        **_restarts(attempt, states, earlier),
        **_pace(attempt, states, earlier),
    )
    if verdict:
        _apply_verdict(snapshot, verdict, has_ended, is_own)
    elif not reports:
        snapshot.state, snapshot.cause = "stalled", "No worker can be reached, so the run's state is unknown."
    elif trouble := _trouble(attempt, reports):
        snapshot.state, snapshot.cause, snapshot.culprit = "stalled", describe(trouble), trouble["worker"]
    elif any(state.get("is_recovering") for state in states.values()) or (
        attempt.recovering_from and snapshot.state == "starting"
    ):
        last = snapshot.restart_causes[-1]
        snapshot.state, snapshot.cause, snapshot.culprit = "recovering", last.cause, last.worker
    return snapshot


def verdict_in(reports: Reports) -> Any:
    verdicts = [report["state"].get("verdict") for report in reports.values() if report["state"]]
    return next(filter(None, verdicts), None)


def find_stragglers(workers: list[WorkerStatus]) -> tuple[int, ...]:
    """By each worker's own time, because collectives give all of them the same step time."""
    timed = [(each.own_seconds, each.step_seconds, each.worker) for each in workers]
    known = [(own, step, worker) for own, step, worker in timed if own is not None and step]
    usual = statistics.median_low([own for own, _, _ in known] or [0.0])
    return tuple(worker for own, step, worker in known if own - usual > _STRAGGLING_SHARE * step)


def _newest(states: _States, kind: str) -> dict[str, Any]:
    events = [state["latest"][kind] for state in states.values() if kind in state.get("latest", {})]
    return max(events, key=lambda event: event.get("step", 0), default={})


def _task_metrics(step: dict[str, Any], held_out: dict[str, Any]) -> dict[str, float]:
    events = {"": step, "held_out_": held_out}
    return {
        prefix + name: event[name]
        for prefix, event in events.items()
        for name in TASK_METRICS
        if name in event
    }


def _has_begun(state: dict[str, Any], is_own: bool) -> bool:
    return bool("step" in state.get("latest", {}) or (is_own and (state.get("pid") or state.get("outcome"))))


def _restarts(attempt: Attempt, states: _States, earlier: Snapshot) -> dict[str, Any]:
    inside: list[dict[str, Any]] = max(
        (state.get("restarts", []) for state in states.values()), key=len, default=[]
    )
    new = [Restart(**restart) for restart in inside]
    if cause := attempt.recovering_from:
        new.insert(0, Restart(time=attempt.started, step=earlier.step, worker=earlier.culprit, cause=cause))
    return {
        "restarts": earlier.restarts + len(new),
        "restarts_left": max(attempt.rules.max_restarts - attempt.restarts_spent - len(inside), 0),
        "restart_causes": (*earlier.restart_causes, *new)[-_MOST_CAUSES:],
    }


def _pace(attempt: Attempt, states: _States, earlier: Snapshot) -> dict[str, Any]:
    state = max(states.values(), key=lambda state: state.get("seconds", 0), default={})
    elapsed = attempt.seconds_before + state.get("seconds", 0)
    training = state.get("training_seconds", earlier.training_seconds)
    figures = {"elapsed_seconds": elapsed, "training_seconds": training}
    figures["loss_curve"] = state.get("loss_curve", earlier.loss_curve)
    if attempt.program:
        return figures
    step, vocab_size = _newest(states, "step"), _newest(states, "start").get("vocab_size")
    figures["goodput"] = min(training / elapsed, 1.0) if training and elapsed else None
    if state.get("pace") and step:
        figures["eta_seconds"] = state["pace"] * (attempt.settings["train"]["steps"] - step["step"])
    if attempt.accelerator and vocab_size and step:
        ideal = _seconds_at_peak(
            json.dumps(attempt.settings), vocab_size, attempt.accelerator, attempt.slices
        )
        figures["mfu"] = ideal / (state.get("step_seconds") or step["step_seconds"])
    return figures


@functools.cache
def _seconds_at_peak(settings: str, vocab_size: int, accelerator: str, slices: int) -> float:
    from trainer.spec.accelerators import parse_accelerator
    from trainer.spec.costs import model_flops
    from trainer.spec.loader import stored_recipe
    from trainer.spec.workload import Workload

    recipe = stored_recipe(json.loads(settings), "the run's recipe").resolve().recipe
    work = Workload(recipe, vocab_size, parse_accelerator(accelerator), slices)
    return model_flops(work) / (work.accelerator.peak_flops * slices)


def _trouble(attempt: Attempt, reports: Reports) -> Any:
    """A frozen runner comes first: what it last wrote is old, and the others can only guess."""
    limit = Limits(attempt.rules.hang_seconds).silence / 3
    for index, report in reports.items():
        if (report.get("age") or 0) > max(limit, 3):
            return {"worker": index, "message": f"its runner has been frozen for {report['age']:.0f} s."}
    suspects = [report["state"].get("suspect") for report in reports.values() if report["state"]]
    return next(filter(None, suspects), None)


def _apply_verdict(snapshot: Snapshot, verdict: Any, has_ended: bool, is_own: bool) -> None:
    if culprit := verdict["culprit"]:
        snapshot.cause, snapshot.hint, snapshot.culprit = (
            describe(culprit),
            culprit.get("hint"),
            culprit["worker"],
        )
    elif verdict["state"] == "stopped" and not is_own and snapshot.step > (snapshot.checkpoint_step or 0):
        snapshot.cause = f"It was ended before it could save step {snapshot.step}."
    if has_ended:
        was_refused = not is_own and culprit and culprit.get("exit_code") == RequestError.exit_status
        snapshot.state, snapshot.eta_seconds = verdict["state"], None
        snapshot.exit_status = 0 if not culprit else RequestError.exit_status if was_refused else 1
        snapshot.is_recoverable = bool(verdict.get("is_lost") and snapshot.restarts_left)
    elif culprit:
        snapshot.state = "stalled"


def _worker_status(index: int, report: Any, verdict: Any, resumed_from: int, is_own: bool) -> WorkerStatus:
    state = report["state"] or {}
    latest = state.get("latest", {})
    step = latest.get("step", {})
    status = WorkerStatus(
        worker=index,
        state="recovering"
        if state.get("is_recovering")
        else "running"
        if _has_begun(state, is_own)
        else "starting",
        step=(step or latest.get("start", {})).get("step", resumed_from),
        loss=step.get("loss"),
        tokens_per_second=step.get("tokens_per_second"),
        input_wait_seconds=None if is_own else step.get("input_wait_seconds"),
        **state.get("vitals", {}),
    )
    if report["alive"] and not state.get("verdict"):
        _add_signs_of_life(status, state, report.get("age"))
    elif verdict and verdict["culprit"]:
        is_culprit = verdict["culprit"]["worker"] in (index, None)
        status.state = "failed" if is_culprit or not state.get("verdict") else "stopped"
    elif verdict:
        status.state = verdict["state"]
    elif state:
        status.state, status.detail = "failed", _VANISHED
    return status


def _add_signs_of_life(status: WorkerStatus, state: dict[str, Any], age: float | None) -> None:
    status.pid = state.get("pid")
    status.phase = "exited" if state.get("outcome") else state.get("latest", {}).get("phase", {}).get("phase")
    began = state.get("latest", {}).get("phase", {}).get("time")
    if began and "time" in state and not state.get("outcome"):  # both by the worker's own clock
        status.phase_seconds = max(state["time"] + (age or 0) - began, 0)
    status.step_seconds, status.own_seconds = state.get("step_seconds"), state.get("own_seconds")
    status.device_memory_bytes, status.device_memory_limit_bytes = state.get("device_memory") or (None, None)
    if age is not None:
        status.heartbeat_age_seconds = age + (state.get("silent_seconds") or 0)
