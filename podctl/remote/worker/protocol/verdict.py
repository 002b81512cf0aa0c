"""From how each worker's program ended to how the run ended, and whose fault that was."""

from __future__ import annotations

from typing import Literal, TypedDict

DONE = "done"
SAVED = "saved"  # saved and ended early, because some worker got SIGTERM
SIGNALLED = "signalled"  # the same, on a worker that got it
FAILED = "failed"
SECONDARY = "echo"  # A collective failed, because another worker was gone. `state.json` spells it so.
KILLED = "killed"  # by its runner
HUNG = "hung"
LOST = "lost"  # Its runner is gone, which nothing inside the pod can fix.


class _OutcomeOfAnyRelease(TypedDict):
    worker: int | None  # None: all of them
    kind: str  # one of the above
    message: str
    hint: str | None
    exit_code: int | None


class Outcome(_OutcomeOfAnyRelease, total=False):
    """How one worker's process ended. An earlier release's runner may not write these fields."""

    signature: str | None  # Two failures with one signature are the same failure. A signal has none.
    is_final: bool  # No restart can help.
    has_diverged: bool  # The trainer found that its loss had diverged.


class _VerdictOfAnyRelease(TypedDict):
    state: Literal["stopped", "succeeded", "failed"]
    culprit: Outcome | None


class Verdict(_VerdictOfAnyRelease, total=False):
    """How the attempt ended. An earlier release's runner may not write these fields."""

    is_lost: bool  # A watcher may bring it back.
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
    """`outcomes` are in the order of their arrival."""
    ranks = (
        [(FAILED, LOST)]
        if stop_requested
        else [(FAILED, LOST, HUNG), (SECONDARY,), (SIGNALLED,), (SAVED, KILLED)]
    )
    culprit = next((found for kinds in ranks for found in outcomes if found["kind"] in kinds), None)
    if culprit:
        is_lost = not stop_requested and any(found["kind"] == LOST for found in outcomes)
        return failure(culprit, is_lost=is_lost and not culprit["is_final"])
    is_whole = bool(outcomes) and all(found["kind"] == DONE for found in outcomes)
    state: Literal["succeeded", "stopped"] = "succeeded" if is_whole else "stopped"
    return {"state": state, "culprit": None, "is_lost": False, "is_preempted": False}
