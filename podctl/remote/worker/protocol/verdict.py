"""Decide from each worker's outcome how the attempt ended, and which worker was at fault."""

from __future__ import annotations

from typing import Literal, TypedDict

DONE = "done"
SAVED = "saved"  # saved and ended early, because some worker got SIGTERM
SIGNALLED = "signalled"  # like SAVED, on a worker that got the signal
FAILED = "failed"
SECONDARY = "echo"  # A collective failed because another worker was gone. "echo" is the stored name.
KILLED = "killed"  # by its runner
HUNG = "hung"
LOST = "lost"  # Its runner is gone, which nothing inside the pod can fix.


class _OutcomeOfAnyRelease(TypedDict):
    worker: int | None  # None means all workers.
    kind: str  # DONE, SAVED, FAILED and so on
    message: str
    hint: str | None
    exit_code: int | None


class Outcome(_OutcomeOfAnyRelease, total=False):
    """How one worker's process ended. An earlier release's runner may not write these fields."""

    signature: str | None  # Equal for repeats of one failure. None for a process that a signal killed.
    is_final: bool  # No restart can help.
    has_diverged: bool  # The trainer found that its loss had diverged.
    had_devices: bool  # The trainer had started its devices.
    is_in_xla: bool  # XLA raised an error, or native code crashed, after the devices had started.
    refusal_of_flags: str  # the line in which the compiler refused one of the XLA flags that podctl chose


class _VerdictOfAnyRelease(TypedDict):
    state: Literal["stopped", "succeeded", "failed"]
    culprit: Outcome | None


class Verdict(_VerdictOfAnyRelease, total=False):
    """How the attempt ended. An earlier release's runner may not write these fields."""

    is_lost: bool  # A runner was lost, so a watcher may recover the run.
    is_preempted: bool  # It was lost after a notice, which costs no restart.


def outcome(
    worker: int | None,
    kind: str,
    message: str = "",
    hint: str | None = None,
    exit_code: int | None = None,
    *,
    signature: str | None = None,
    is_final: bool = False,
) -> Outcome:
    return Outcome(
        worker=worker,
        kind=kind,
        message=message,
        hint=hint,
        exit_code=exit_code,
        signature=signature,
        is_final=is_final,
    )


def describe(culprit: Outcome) -> str:
    who = "every worker" if culprit["worker"] is None else f"worker {culprit['worker']}"
    return f"{who}: {culprit['message']}"


def failure(culprit: Outcome | None, *, is_lost: bool) -> Verdict:
    return {"state": "failed", "culprit": culprit, "is_lost": is_lost, "is_preempted": False}


def decide(outcomes: list[Outcome], stop_requested: bool) -> Verdict:
    """Blame the most serious outcome, and among equals the first. `outcomes` are in order of arrival."""
    blame_order = (
        [(FAILED, LOST)]
        if stop_requested
        else [(FAILED, LOST, HUNG), (SECONDARY,), (SIGNALLED,), (SAVED, KILLED)]
    )
    culprit = next((ended for kinds in blame_order for ended in outcomes if ended["kind"] in kinds), None)
    if culprit:
        is_lost = not stop_requested and any(ended["kind"] == LOST for ended in outcomes)
        return failure(culprit, is_lost=is_lost and not culprit["is_final"])
    are_all_done = bool(outcomes) and all(ended["kind"] == DONE for ended in outcomes)
    state: Literal["succeeded", "stopped"] = "succeeded" if are_all_done else "stopped"
    return {"state": state, "culprit": None, "is_lost": False, "is_preempted": False}
