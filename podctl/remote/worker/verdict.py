"""From how each worker's program ended to how the run ended, and whose fault that was."""

from __future__ import annotations

from typing import Any, Dict

# {"worker", "kind", "message", "hint", "exit_code"}, where kind is one of the following.
Outcome = Dict[str, Any]

DONE = "done"
SAVED = "saved"  # saved and ended early, because some worker got SIGTERM
SIGNALLED = "signalled"  # the same, on a worker that got it
FAILED = "failed"
ECHO = "echo"  # failed because another worker was gone
KILLED = "killed"  # by its runner


def outcome(
    worker: int, kind: str, message: str = "", hint: str | None = None, exit_code: int | None = None
) -> Outcome:
    return {"worker": worker, "kind": kind, "message": message, "hint": hint, "exit_code": exit_code}


def decide(outcomes: list[Outcome], stop_requested: bool) -> dict[str, Any]:
    """`outcomes` are in the order of their arrival."""

    def first(*kinds: str) -> Outcome | None:
        return next((found for kind in kinds for found in outcomes if found["kind"] == kind), None)

    culprit = first(FAILED) if stop_requested else first(FAILED, ECHO, SIGNALLED, SAVED, KILLED)
    if culprit:
        return {"state": "failed", "culprit": culprit}
    is_whole = bool(outcomes) and all(found["kind"] == DONE for found in outcomes)
    return {"state": "succeeded" if is_whole else "stopped", "culprit": None}
