"""Work out how a program ended from its exit status, its last events and its last output."""

from __future__ import annotations

import functools
import re
import signal
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

from ..protocol import verdict
from ..protocol.state import Event
from ..system import machine

_WRONG_REQUEST = 2
_INTERRUPTED = 75  # the trainer's exit status after it saved on SIGTERM
_MAX_MESSAGE_CHARACTERS = 2000

# JAX and its collectives use these words when another process is gone.
_PEER_LOST = re.compile(
    r"gloo|coordination.?service|distributed service|barrier|nccl|slice.?failure|socket closed", re.IGNORECASE
)
# An explained error, such as a failed save, may quote the user's text, so it needs a stricter pattern.
_WRAPPED_PEER_LOST = re.compile(
    r"gloo/transport|coordination.?service|nccl operation|slice.?failure", re.IGNORECASE
)
# Addresses, ports, times and temporary names differ between two occurrences of one error.
_VARYING = re.compile(r"\w*\d\w*")
# These are Abseil's words for a wrong name or value, XLA's own, and libtpu's for a flag that the chip
# does not support. Abseil's "Accessing retired flag" is left out, since the process goes on after it.
_FLAG_REFUSED = re.compile(r"Unknown (command line )?flag|specified for flag|Please disable it with")
_FLAG_NAME = re.compile(r"xla_\w+")
# The trainer explains a lack of device memory itself, and then quotes XLA's name for that memory.
_XLA_ERROR = re.compile(r"^(Jax|Xla)RuntimeError|\b(hbm|HBM)\b")
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_BEFORE_DEVICES = (None, "loading", "joining")


class Exit(NamedTuple):
    status: int
    signals_sent: set[int]  # by its runner
    latest: dict[str, Event]
    last_lines: list[str]
    folder: Path
    notice: str  # the signal or notice that made it save and end, if it did


def diagnose(worker: int, ended: Exit) -> verdict.Outcome:
    outcome = functools.partial(verdict.outcome, worker, exit_code=ended.status)
    status, interrupted = ended.status, ended.latest.get("interrupted")
    if status == 0 or "finished" in ended.latest:
        return outcome(verdict.DONE)
    if status == _INTERRUPTED and interrupted:
        kind = verdict.SIGNALLED if interrupted["signalled"] else verdict.SAVED
        return outcome(
            kind, f"got {ended.notice}, so all workers saved step {interrupted['step']} and ended."
        )
    if status > 0 and machine.is_full(ended.folder):
        hint = "Free some space in its home. Old environments, bundles and runs are under ~/.podctl."
        return outcome(verdict.FAILED, "its disk is full.", hint, is_final=True)
    return _failure(ended, outcome)


def _failure(ended: Exit, outcome: Callable[..., verdict.Outcome]) -> verdict.Outcome:
    status, lines = ended.status, ended.last_lines
    if error := ended.latest.get("error"):
        is_secondary = (_WRAPPED_PEER_LOST if error["is_explained"] else _PEER_LOST).search(error["message"])
        message = error["message"][:_MAX_MESSAGE_CHARACTERS]
        failed = outcome(
            verdict.SECONDARY if is_secondary else verdict.FAILED,
            message,
            error["hint"],
            # A transient error has no signature, so that repeating it does not make it final.
            signature=None if error.get("is_passing") else _VARYING.sub("", message),
            is_final=status == _WRONG_REQUEST or error.get("is_final", False),
        )
        failed["has_diverged"] = error.get("has_diverged", False)
        return failed
    if -status in ended.signals_sent:
        return outcome(verdict.KILLED, "was ended by its runner.")
    if status == -signal.SIGKILL:
        return outcome(
            verdict.FAILED, "was killed by SIGKILL.", "If nobody killed it, it ran out of host memory."
        )
    if status < 0 and -status != signal.SIGABRT:
        return outcome(verdict.FAILED, f"was killed by {_signal_name(-status)}.")
    how = "aborted" if status < 0 else f"exited with status {status}"
    ending = ". Its log ends:\n" + "\n".join(lines[-5:])[-_MAX_MESSAGE_CHARACTERS:] if lines else "."
    # A shell reports its child's signal as 128 plus the number.
    signature = f"{status} {_VARYING.sub('', ''.join(lines[-1:]))}" if 0 < status <= 128 else None
    kind = verdict.SECONDARY if status < 0 and any(map(_PEER_LOST.search, lines)) else verdict.FAILED
    return outcome(kind, how + ending, signature=signature)


def note_part_of_xla(failure: verdict.Outcome, ended: Exit, flags: Iterable[str]) -> None:
    """Add to the trainer's failure whether it came from XLA, and any refusal of one of `flags`."""
    message, names = (
        ended.latest.get("error", {}).get("message", ""),
        set(_FLAG_NAME.findall(" ".join(flags))),
    )
    for line in [*message.splitlines(), *ended.last_lines]:
        if (refusal := _FLAG_REFUSED.search(line)) and names.intersection(
            _FLAG_NAME.findall(line, refusal.end())
        ):
            failure.setdefault("refusal_of_flags", line[-_MAX_MESSAGE_CHARACTERS:])
    failure["had_devices"] = ended.latest.get("phase", {}).get("phase") not in _BEFORE_DEVICES
    failure["is_in_xla"] = (
        failure["kind"] == verdict.FAILED
        and failure["had_devices"]
        and (-ended.status in _CRASHES or bool(_XLA_ERROR.search(message)))
    )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
