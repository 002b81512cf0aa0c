"""Tell a hang from slow work, and the worker that causes it from those that wait for it."""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple

from ..protocol.verdict import HUNG, Outcome, outcome
from .link import Beat

# These are the activities of an ordinary step. Others, such as a compile or a save, may take very long.
_IN_A_STEP = {"input": "waiting for its data", "step": "in the train step", "leaving": "exiting"}
_FROZEN_SECONDS = 5
_STEPS_OF_SLACK = 10
_HEARTBEATS_TO_START = 10
_STALL_HINT = "`podctl logs --errors` has every worker's stacks. If it is only slow, raise --hang-timeout."


class Limits(NamedTuple):
    """The timeouts in seconds, which all derive from `--hang-timeout`."""

    step: float

    @property
    def silence(self) -> float:
        """The longest gap between heartbeats. They are up to 1 s apart, and a third of this is suspect."""
        return max(self.step / 3, 6)

    @property
    def slow_silence(self) -> float:
        """The same outside a step, where imports and opening the accelerator block Python's threads."""
        return max(self.step * 3, 120)

    @property
    def slow_work(self) -> float:
        return max(self.step * 20, 300)

    @property
    def absence(self) -> float:
        """The time to wait for a silent runner before it counts as lost."""
        return max(self.step * 3, 60)


class Suspicion(NamedTuple):
    share: float  # the elapsed fraction of its timeout
    culprit: Outcome

    @property
    def is_reportable(self) -> bool:
        return self.share >= 1 / 3

    @property
    def is_certain(self) -> bool:
        return self.share >= 1


class HangDetector:
    def __init__(self, limits: Limits, heartbeat_seconds: float | None = None) -> None:
        self._limits, self._heartbeat_seconds = limits, heartbeat_seconds
        self._round_with_events: int | None = None
        self._progress_marks: dict[int, list[float | None]] = {}
        self._progressed_at = 0.0
        self._stalls: collections.Counter[int] = collections.Counter()  # by step

    def check(self, now: float, beats: Mapping[int, Beat], silences: Mapping[int, float]) -> Suspicion | None:
        """Return the strongest suspicion. `beats` covers running programs, and `silences` all links."""
        marks = {worker: beat["mark"] for worker, beat in beats.items()}
        if marks != self._progress_marks:
            self._progress_marks, self._progressed_at = marks, now
        signs = [self._silent_link(silences), *(self._frozen(*pair) for pair in beats.items())]
        strongest = max(signs, key=lambda sign: sign.share)
        # Every worker stalls while one is frozen or cut off, so look for a stall only if none is.
        if not strongest.is_reportable and any(beat["activity"] for beat in beats.values()):
            strongest = self._stall(now - self._progressed_at, beats)
        elif not strongest.is_reportable and beats and self._heartbeat_seconds:
            return self._missed_heartbeat(self._heartbeat_seconds, beats)
        return strongest if strongest.is_reportable else None

    def _silent_link(self, silences: Mapping[int, float]) -> Suspicion:
        worker = max(silences, key=silences.__getitem__, default=0)
        seconds = silences.get(worker, 0)
        others = [silence for other, silence in silences.items() if other]
        if len(others) > 1 and min(others) > seconds / 2:
            worker = 0  # The coordinator runs there, so if all others seem silent, it is the one cut off.
        message = f"its runner was silent for {seconds:.0f} s: its link is cut, or its machine is frozen."
        return Suspicion(seconds / self._limits.silence, outcome(worker, HUNG, message))

    def _frozen(self, worker: int, beat: Beat) -> Suspicion:
        if beat["stopped_seconds"]:
            seconds, limit, how = beat["stopped_seconds"], float(_FROZEN_SECONDS), "stopped by a signal"
        else:
            limit = self._limits.silence if beat["activity"] in _IN_A_STEP else self._limits.slow_silence
            seconds, how = beat["silent_seconds"], "without a heartbeat"
        return Suspicion(seconds / limit, outcome(worker, HUNG, f"was frozen for {seconds:.0f} s, {how}."))

    def _stall(self, seconds: float, beats: Mapping[int, Beat]) -> Suspicion:
        step = min(beat["step"] for beat in beats.values())
        limit = max(map(self._stall_timeout, beats.values())) * 2 ** self._stalls[step]
        busy = [worker for worker, beat in beats.items() if not beat["is_waiting"]] or list(beats)
        earliest = min(beats[worker]["step"] for worker in busy)
        behind = sorted(worker for worker in busy if beats[worker]["step"] == earliest)
        activity = beats[behind[0]]["activity"] or "starting"
        message = f"stood still for {seconds:.0f} s, {_IN_A_STEP.get(activity, activity)}."
        is_everyone = len(behind) == len(beats) > 1
        if len(behind) > 1 and not is_everyone:
            message += f" So did {len(behind) - 1} more."
        if seconds >= limit:
            self._stalls[step] += 1
        culprit = outcome(None if is_everyone else behind[0], HUNG, message, _STALL_HINT, signature=activity)
        return Suspicion(seconds / limit, culprit)

    def _missed_heartbeat(self, limit: float, beats: Mapping[int, Beat]) -> Suspicion | None:
        """Detect a hang in a user's program, in which perhaps only one worker ever writes events."""
        number = next(iter(beats.values()))["round"]
        watched = {worker: beat for worker, beat in beats.items() if beat["has_reported"]}
        if watched:
            self._round_with_events = number
        elif self._round_with_events != number:
            watched, limit = dict(beats), limit * _HEARTBEATS_TO_START
        step = min((beat["step"] for beat in watched.values()), default=0)
        seconds = max((beat["quiet_seconds"] for beat in watched.values()), default=0)
        if seconds < limit * 2 ** self._stalls[step]:
            return None
        self._stalls[step] += 1
        # The others soon wait for the hung worker and go quiet too, so blame the one with the lowest step.
        quiet = {
            worker: beat["step"] for worker, beat in watched.items() if beat["quiet_seconds"] > seconds / 2
        }
        behind = sorted(worker for worker in quiet if quiet[worker] == min(quiet.values()))
        worker = None if len(behind) == len(beats) > 1 else behind[0]
        message, hint = f"wrote no event for {seconds:.0f} s.", "If it is only slow, raise --heartbeat."
        return Suspicion(1, outcome(worker, HUNG, message, hint, signature="no event"))

    def _stall_timeout(self, beat: Beat) -> float:
        if beat["activity"] not in _IN_A_STEP:
            return self._limits.slow_work
        return self._limits.step + _STEPS_OF_SLACK * (beat["step_seconds"] or 0) + beat["retry_seconds"]
