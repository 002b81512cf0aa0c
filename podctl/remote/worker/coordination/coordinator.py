"""The coordinator, a thread in worker 0's runner, decides when all runners start, restart and end.

Workers may share no disk, so each runner talks to it over TCP. A connection that closes ends the attempt,
because only the control node can start a runner. Every runner stores the verdict, so any one reachable worker
can report it.
"""

from __future__ import annotations

import collections
import math
import time
from typing import Callable

from ..protocol.orders import Orders
from ..protocol.state import RunnerRestart
from ..protocol.verdict import (
    DONE,
    FAILED,
    HUNG,
    KILLED,
    LOST,
    SECONDARY,
    SIGNALLED,
    Outcome,
    Verdict,
    decide,
    describe,
    outcome,
)
from ..system.clock import Clock
from .hangs import HangDetector, Limits
from .link import Beat, Finish, FromRunner, Progress
from .members import Members, listen
from .precautions import PrecautionChooser

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60
_MAX_EQUAL_EXCEPTIONS = 2
_MAX_EQUAL_STALLS = 3  # Each stall gets twice the timeout of the one before.
_JOIN_SECONDS = 60
_SECONDS_BETWEEN_CHECKS = 0.25
# After a collective fails, wait this long for the root cause, since a killed process is slow to be reaped.
_SECONDS_FOR_ROOT_CAUSE = 3
_SECONDS_TO_DIE = 30
_SECONDS_TO_DISCONNECT = 45  # The runners upload their last logs in this time.
_SECONDS_OF_NOTICE = 300  # A runner that is lost this soon after a notice counts as preempted.


def pause_after(failures: int) -> float:
    """Return the backoff in seconds. `failures` counts the consecutive failures before this one."""
    return float(min(_FIRST_PAUSE_SECONDS << min(failures, 16), _LONGEST_PAUSE_SECONDS))


class Restarts:
    def __init__(self, budget: int, spent: int) -> None:
        self._budget, self._spent = budget, spent
        self._seen: collections.Counter[tuple[str, int]] = collections.Counter()
        self._saved_step, self._in_a_row = 0, 0

    def reason_to_give_up(self, culprit: Outcome, step: int, *, is_free: bool) -> str | None:
        """Return None to allow a restart, or else the reason against it, which may be empty."""
        if culprit["is_final"] or not self._budget:
            return ""
        if culprit["signature"]:
            self._seen[culprit["signature"], step] += 1
            count, is_stall = self._seen[culprit["signature"], step], culprit["kind"] == HUNG
            if count >= (_MAX_EQUAL_STALLS if is_stall else _MAX_EQUAL_EXCEPTIONS):
                place = f"after step {step}" if step else "before the first step"
                return f"This happened {'twice' if count == 2 else f'{count} times'} {place}, so it is final."
        if self._spent >= self._budget and not is_free:
            return f"It has used up its restarts (--max-restarts {self._budget})."
        return None

    def spend(self, saved_step: int, *, is_free: bool) -> float:
        """Count a restart. Return the seconds to wait, which grow until a new checkpoint is saved."""
        if saved_step > self._saved_step:
            self._saved_step, self._in_a_row = saved_step, 0
        if not is_free:
            self._spent += 1
        self._in_a_row += 1
        return pause_after(self._in_a_row - 2) if self._in_a_row > 1 else 0.0


class _Round:
    """One start of the programs, until they have all ended. Each restart begins a new round."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.ready: set[int] = set()
        self.beats: dict[int, Beat] = {}
        self.ended: set[int] = set()
        self.outcomes: list[Outcome] = []
        self.kill_at = math.inf
        self.was_killed = False
        self.had_notice = self.has_stepped = False


class Coordinator:
    def __init__(self, members: Members, orders: Orders, is_last: Callable[[Verdict], bool]) -> None:
        """`is_last` says whether the pod is to be deleted after such a verdict."""
        self._members, self._orders, self._is_last = members, orders, is_last
        self._workers = set(range(orders["workers"]))
        self._notice_at = -math.inf
        self.copies: dict[int, str | None] = {}  # by worker: why it could not copy its outputs, or None
        self._limits = Limits(orders["hang_seconds"])
        self._hangs = HangDetector(self._limits, orders["heartbeat_seconds"])
        self._clock = Clock()
        self._restarts = Restarts(orders["max_restarts"], orders["restarts_spent"])
        self._precautions = PrecautionChooser(has_flags=bool(orders["command"]["xla_flags"]))
        self._round = _Round(0)
        self._stop_requested = False
        self._suspect: Outcome | None = None
        self._steps: dict[int | None, int] = {}
        self._saved_step = 0

    def run(self) -> None:
        pause, timeout = 0.0, float(_JOIN_SECONDS)
        if self._orders["turn"] and self._wait_until_ready(pause, timeout):
            self._wait_for_turn()
            timeout = math.inf  # Another worker may still be busy with the run before.
        while True:
            if self._wait_until_ready(pause, timeout):
                self._run_programs()
            verdict = decide(self._round.outcomes, self._stop_requested)
            if not (restart := self._restart_after(verdict)):
                break
            pause = self._restarts.spend(self._saved_step, is_free=restart["is_free"])
            timeout = self._limits.absence
        if self._is_preempted(verdict):
            verdict["is_lost"] = verdict["is_preempted"] = True
        finish = Finish(kind="verdict", verdict=verdict, is_last=self._is_last(verdict))
        self._members.broadcast(finish)
        self._wait_for_disconnects(finish)

    def _is_preempted(self, verdict: Verdict) -> bool:
        """Return whether the attempt failed only because its machines are being preempted."""
        culprit = verdict["culprit"]
        if not (self._orders["is_in_cloud"] and culprit) or culprit["is_final"] or self._stop_requested:
            return False
        is_soon_after_notice = self._clock.now() - self._notice_at < _SECONDS_OF_NOTICE
        return self._round.had_notice or (verdict["is_lost"] and is_soon_after_notice)

    def _wait_for_turn(self) -> None:
        """Wait until worker 0's runner has reserved its worker."""
        self._round.ready.clear()
        self._members.broadcast({"kind": "joined"})
        while not (self._stop_requested or self._round.outcomes):
            if self._round.ready:
                self._members.broadcast({"kind": "turn"})
                return
            self._handle_messages()

    def _wait_until_ready(self, pause: float, timeout: float) -> bool:
        """Return whether all runners became ready, which means joined and with no earlier program alive.

        A restart waits for all runners, so that an old and a new trainer never write the same checkpoint.
        """
        began = self._clock.now()
        while not (self._stop_requested or self._round.outcomes):
            absent, waited = self._workers - self._round.ready, self._clock.now() - began
            if not absent and waited >= pause:
                return True
            silences = self._members.silences() if timeout == math.inf else {}
            if silent := [
                worker for worker in absent if min(silences.get(worker, 0), waited) > self._limits.absence
            ]:
                self._add_outcome(outcome(min(silent), LOST, "its runner did not answer when its turn came."))
            elif absent and waited > timeout:
                what = "answer" if self._round.number else "join"
                self._add_outcome(
                    outcome(min(absent), LOST, f"its runner did not {what} within {timeout:.0f} s.")
                )
            self._handle_messages()
        return False

    def _run_programs(self) -> None:
        current, checked = self._round, 0.0
        with listen(self._members.host) as spare:
            port = spare.getsockname()[1]
        self._members.broadcast({"kind": "start", "program_port": port})
        while current.ended < self._workers and self._clock.now() < current.kill_at + _SECONDS_TO_DIE:
            self._handle_messages()
            now = self._clock.now()
            if not current.was_killed and now >= current.kill_at:
                current.was_killed = True
                self._members.broadcast({"kind": "kill"})
            elif not current.was_killed and now - checked > _SECONDS_BETWEEN_CHECKS:
                checked = now
                self._look_for_hang(now)
            if current.was_killed:
                silences = self._members.silences()
                current.ended |= {worker for worker in silences if silences[worker] > self._limits.silence}
        # If all workers finished, ignore a program that only hung while it exited.
        if sum(ended["kind"] == DONE for ended in current.outcomes) == len(self._workers):
            current.outcomes = [ended for ended in current.outcomes if ended["kind"] == DONE]
        elif len(current.outcomes) < len(self._workers):
            # `stopped` guarantees that no process is left, so a stop fails if a worker has not reported.
            kind = FAILED if self._stop_requested and current.ended < self._workers else KILLED
            current.outcomes.append(outcome(None, kind, "did not end when it was killed."))

    def _look_for_hang(self, now: float) -> None:
        current = self._round
        beats = {worker: beat for worker, beat in current.beats.items() if worker not in current.ended}
        suspicion = self._hangs.check(now, beats, self._members.silences())
        suspect = suspicion.culprit if suspicion else None
        if suspect != self._suspect:
            self._suspect = suspect
            self._members.broadcast({"kind": "suspect", "culprit": suspect})
        if suspicion and suspicion.is_certain:
            current.outcomes.append(suspicion.culprit)
            current.kill_at, current.was_killed = now, True
            self._members.broadcast({"kind": "hang", "cause": describe(suspicion.culprit)})

    def _restart_after(self, verdict: Verdict) -> RunnerRestart | None:
        culprit, failed = verdict["culprit"], self._round
        is_lost = any(ended["kind"] == LOST for ended in failed.outcomes)
        if not culprit or self._stop_requested or is_lost:
            return None
        # A worker that lost its peer may have reported before the peer that refused the flags.
        culprit = next((ended for ended in failed.outcomes if "refusal_of_flags" in ended), culprit)
        step = self._steps.get(culprit["worker"], max(self._steps.values(), default=0))
        is_free = failed.had_notice
        if explanation := self._precautions.drop_flags_after(culprit, has_stepped=failed.has_stepped):
            culprit["message"], is_free = explanation, True
        elif (objection := self._restarts.reason_to_give_up(culprit, step, is_free=is_free)) is not None:
            culprit["hint"] = " ".join(filter(None, [objection, culprit["hint"]])) or None
            return None
        self._round, self._suspect = _Round(failed.number + 1), None
        restart = RunnerRestart(
            time=time.time(), step=step, worker=culprit["worker"], cause=describe(culprit), is_free=is_free
        )
        precautions = self._precautions.for_restart(culprit, has_stepped=failed.has_stepped)
        self._members.broadcast(
            {"kind": "restart", "round": self._round.number, "restart": restart, "precautions": precautions}
        )
        return restart

    def _handle_messages(self) -> None:
        for worker, message in self._members.receive():
            self._handle(worker, message)

    def _handle(self, worker: int, message: FromRunner) -> None:
        current = self._round
        if message["kind"] == "stop":
            self._stop_requested = True
            self._kill_within(message["seconds"])
            self._members.broadcast({"kind": "terminate"})
        elif message["kind"] == "lost":
            self._note_loss(worker, message["reason"])
        elif message.get("round", 0) != current.number:
            return  # The message is from an earlier round, and a network outage delayed it.
        elif message["kind"] in ("hello", "ready"):
            current.ready.add(worker)
        elif message["kind"] == "beat":
            current.beats[worker] = message
            self._note_progress(worker, message)
        elif message["kind"] == "ended":
            if message["had_notice"] or message["outcome"]["kind"] == SIGNALLED:
                current.had_notice, self._notice_at = True, self._clock.now()
            if worker not in current.ended:
                current.ended.add(worker)
                self._add_outcome(message["outcome"])
            self._note_progress(worker, message)

    def _note_progress(self, worker: int, progress: Progress) -> None:
        self._steps[worker] = progress["done_step"]
        self._saved_step = max(self._saved_step, progress["saved_step"])
        self._round.has_stepped |= progress["has_stepped"]

    def _note_loss(self, worker: int, reason: str) -> None:
        if not any(ended["worker"] == worker and ended["kind"] == DONE for ended in self._round.outcomes):
            self._round.ended.add(worker)
            self._add_outcome(outcome(worker, LOST, f"its runner {reason}."))

    def _add_outcome(self, ended: Outcome) -> None:
        self._round.outcomes.append(ended)
        if ended["kind"] in (FAILED, KILLED, SECONDARY, HUNG, LOST):
            self._kill_within(_SECONDS_FOR_ROOT_CAUSE if ended["kind"] == SECONDARY else 0)

    def _kill_within(self, seconds: float) -> None:
        self._round.kill_at = min(self._round.kill_at, self._clock.now() + seconds)

    def _wait_for_disconnects(self, finish: Finish) -> None:
        """Closing first could reset a connection whose verdict is still on its way."""
        deadline = math.inf if finish["is_last"] else self._clock.now() + _SECONDS_TO_DISCONNECT
        while self._clock.now() < deadline and any(
            silence < self._limits.absence for silence in self._members.silences().values()
        ):
            for worker, message in list(self._members.receive()):
                if message["kind"] == "hello":
                    self._members.broadcast(finish)
                elif message["kind"] == "copied":
                    self.copies[worker] = message["problem"]
