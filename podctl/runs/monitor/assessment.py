"""Build a run's snapshot from the state that each worker's runner last wrote."""

import statistics
from collections.abc import Mapping
from typing import Any

from podctl.remote.worker.coordination.hangs import Limits
from podctl.remote.worker.protocol.state import Restart, RunnerReport, RunnerState
from podctl.remote.worker.protocol.verdict import HUNG, LOST, Outcome, Verdict, describe, failure, outcome
from podctl.runs.jobs.catalog import job_of
from podctl.runs.jobs.job import Job
from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.runner_state import States, newest_event, oldest_runner
from podctl.runs.records.snapshot import Snapshot, WorkerStatus, scores_in

Reports = Mapping[int, RunnerReport]

_VANISHED = "its runner ended without a word: it was killed, or the machine restarted."
_COUNTS_OF_DATA = ("skipped_records", "left_out_examples", "truncated_examples")
_MAX_CAUSES = 100
_STRAGGLING_SHARE = 0.25  # the share of a step by which a straggler's own time exceeds the median


def assess(
    run: Run, reports: Reports, unreachable: Mapping[int, str], earlier: Snapshot | None, is_starting: bool
) -> Snapshot:
    """`earlier` is the previous attempt's last snapshot. It supplies the figures that this one lacks."""
    attempt, job = run.latest, job_of(run.latest)
    earlier = earlier or Snapshot.blank(run.key, attempt.pod, 0)
    states: States = {index: report["state"] or {} for index, report in reports.items()}
    verdict = verdict_in(reports)
    has_ended = bool(reports) and not is_starting and not any(report["alive"] for report in reports.values())
    if has_ended and verdict is None:
        verdict = failure(outcome(min(reports), LOST, _VANISHED), is_lost=True)
    resumed_from = earlier.checkpoint_step or attempt.branch_step
    workers = [
        _worker_status(index, reports[index], verdict, resumed_from, job)
        if index in reports
        else WorkerStatus(worker=index, state="unreachable", detail=unreachable.get(index))
        for index in range(attempt.workers)
    ]
    step, saved = newest_event(states, "step"), newest_event(states, "checkpoint")
    waits = [state.get("is_waiting", False) for state in states.values() if state]
    is_waiting = bool(waits) and all(waits)
    warnings = (line for state in states.values() for line in state.get("warnings", ()))
    snapshot = Snapshot(
        run=run.key,
        pod=attempt.pod,
        state="running" if any(job.has_begun(state) for state in states.values()) else "starting",
        step=max((worker.step for worker in workers if worker.worker in reports), default=resumed_from),
        loss=step.get("loss"),
        held_out_loss=newest_event(states, "held_out").get("loss", earlier.held_out_loss),
        held_out=newest_event(states, "held_out").get("sources", earlier.held_out),
        export=newest_event(states, "export").get("path"),
        has_started=not is_waiting,
        tokens_per_second=step.get("tokens_per_second"),
        checkpoint_step=saved.get("step", earlier.checkpoint_step),
        checkpoint=saved.get("path", earlier.checkpoint),
        **{name: newest_event(states, "data").get(name, getattr(earlier, name)) for name in _COUNTS_OF_DATA},
        scores=tuple(scores_in(newest_event(states, "scores"))) or earlier.scores,
        notes=tuple(dict.fromkeys([*earlier.notes, *newest_event(states, "notes").get("notes", ())])),
        warnings=tuple(dict.fromkeys(warnings)),
        stragglers=find_stragglers(workers),
        workers=workers,
        **_restarts(attempt, states, earlier),
        **_pace(attempt, states, earlier, job),
    )
    if problem := states.get(0, {}).get("undeleted"):
        snapshot.undeleted = problem
        snapshot.warnings += (f"{attempt.pod} is undeleted, and still billed: {problem}",)
    if verdict:
        _apply_verdict(snapshot, verdict, has_ended, attempt)
    elif not reports:
        snapshot.state, snapshot.cause = "stalled", "No worker can be reached, so the run's state is unknown."
    elif suspect := _suspect(attempt, reports):
        snapshot.state, snapshot.cause, snapshot.culprit = "stalled", describe(suspect), suspect["worker"]
    elif is_waiting:
        snapshot.state = "queued"
    elif any(state.get("is_recovering") for state in states.values()) or (
        attempt.recovering_from and snapshot.state == "starting"
    ):
        last = snapshot.restart_causes[-1]
        snapshot.state, snapshot.cause, snapshot.culprit = "recovering", last["cause"], last["worker"]
    return snapshot


def verdict_in(reports: Reports) -> Verdict | None:
    verdicts = [report["state"].get("verdict") for report in reports.values() if report["state"]]
    return next(filter(None, verdicts), None)


def find_stragglers(workers: list[WorkerStatus]) -> tuple[int, ...]:
    """Compare the time spent on each host alone, because collectives equalize the step times."""
    timed = [
        (status.worker, status.own_seconds, status.step_seconds)
        for status in workers
        if status.own_seconds is not None and status.step_seconds
    ]
    median = statistics.median_low([alone for _, alone, _ in timed] or [0.0])
    return tuple(worker for worker, alone, step in timed if alone - median > _STRAGGLING_SHARE * step)


def _restarts(attempt: Attempt, states: States, earlier: Snapshot) -> dict[str, Any]:
    inside = max((state.get("restarts", []) for state in states.values()), key=len, default=[])
    spent = sum(not restart.get("is_free") for restart in inside)
    new: list[Restart] = list(inside)
    if cause := attempt.recovering_from:
        new.insert(0, Restart(time=attempt.started, step=earlier.step, worker=earlier.culprit, cause=cause))
    refused = filter(None, (state.get("refused_flags") for state in states.values()))
    return {
        "refused_flags": next(refused, earlier.refused_flags),
        "restarts": earlier.restarts + len(new),
        "restarts_left": max(attempt.rules.max_restarts - attempt.restarts_spent - spent, 0),
        "restart_causes": (*earlier.restart_causes, *new)[-_MAX_CAUSES:],
    }


def _pace(attempt: Attempt, states: States, earlier: Snapshot, job: Job) -> dict[str, Any]:
    state = oldest_runner(states)
    elapsed = attempt.seconds_before + state.get("seconds", 0)
    training = state.get("training_seconds", earlier.training_seconds)
    goodput = min(training / elapsed, 1.0) if training and elapsed else None
    return {
        "elapsed_seconds": elapsed,
        "training_seconds": training,
        "loss_curve": state.get("loss_curve", earlier.loss_curve),
        **job.figures(attempt, states, earlier, goodput=goodput),
    }


def _suspect(attempt: Attempt, reports: Reports) -> Outcome | None:
    """Blame a frozen runner first, because its own state is stale and the others can only guess."""
    limit = Limits(attempt.rules.hang_seconds).silence / 3
    for index, report in reports.items():
        if (age := report["age"] or 0) > max(limit, 3):
            return outcome(index, HUNG, f"its runner has been frozen for {age:.0f} s.")
    suspects = [report["state"].get("suspect") for report in reports.values() if report["state"]]
    return next(filter(None, suspects), None)


def _apply_verdict(snapshot: Snapshot, verdict: Verdict, has_ended: bool, attempt: Attempt) -> None:
    job = job_of(attempt)
    if culprit := verdict["culprit"]:
        snapshot.cause, snapshot.hint = describe(culprit), culprit["hint"]
        snapshot.culprit, snapshot.has_diverged = culprit["worker"], culprit.get("has_diverged", False)
    elif verdict["state"] == "stopped" and snapshot.step > attempt.branch_step:
        snapshot.cause = job.describe_unsaved_work(snapshot)
    if has_ended:
        snapshot.state, snapshot.eta_seconds = verdict["state"], None
        snapshot.exit_status = job.exit_status(culprit) if culprit else 0
        snapshot.is_recoverable = bool(
            verdict.get("is_lost") and (snapshot.restarts_left or not snapshot.has_started)
        )
        if verdict.get("is_preempted"):
            snapshot.state, snapshot.is_recoverable = "preempted", True
    elif culprit:
        snapshot.state = "stalled"


def _worker_status(
    index: int, report: RunnerReport, verdict: Verdict | None, resumed_from: int, job: Job
) -> WorkerStatus:
    state: RunnerState = report["state"] or {}
    latest = state.get("latest", {})
    step = latest.get("step", {})
    status = WorkerStatus(
        worker=index,
        state="running" if job.has_begun(state) else "starting",
        step=(step or latest.get("start", {})).get("step", resumed_from),
        loss=step.get("loss"),
        tokens_per_second=step.get("tokens_per_second"),
        input_wait_seconds=job.input_wait_seconds(step),
        **state.get("vitals", {}),
    )
    if state.get("is_waiting"):
        status.state = "queued"
    elif state.get("is_recovering"):
        status.state = "recovering"
    if report["alive"] and not state.get("verdict"):
        _add_signs_of_life(status, state, report["age"])
    elif verdict and verdict["culprit"]:
        is_culprit = verdict["culprit"]["worker"] in (index, None)
        status.state = "failed" if is_culprit or not state.get("verdict") else "stopped"
    elif verdict:
        status.state = verdict["state"]
    elif state:
        status.state, status.detail = "failed", _VANISHED
    return status


def _add_signs_of_life(status: WorkerStatus, state: RunnerState, age: float | None) -> None:
    status.pid = state.get("pid")
    phase = state.get("latest", {}).get("phase", {})
    status.phase = "exited" if state.get("outcome") else phase.get("phase")
    began = phase.get("time")
    if began and "time" in state and not state.get("outcome"):  # Both times are by the worker's clock.
        status.phase_seconds = max(state["time"] + (age or 0) - began, 0)
    status.step_seconds, status.own_seconds = state.get("step_seconds"), state.get("own_seconds")
    status.device_memory_bytes, status.device_memory_limit_bytes = state.get("device_memory") or (None, None)
    if age is not None:
        status.heartbeat_age_seconds = age + (state.get("silent_seconds") or 0)
