"""Decide whether a restart goes without the XLA flags that podctl chose, or without the compile cache."""

from __future__ import annotations

from ..protocol.verdict import HUNG, Outcome
from .link import Precautions


class PrecautionChooser:
    """The flags are dropped at once if the compiler names one of them as refused.

    A flag may also break a compile without being named. So a failure in XLA that is final, or that comes
    twice in a row, gets one try without the flags. If that fails in XLA too, they were not the cause, and
    come back. The choice is settled once a step has been taken.
    """

    def __init__(self, has_flags: bool) -> None:
        self._is_settled = not has_flags
        self._is_without_flags = self._failed_in_xla = False

    def drop_flags_after(self, culprit: Outcome, *, has_stepped: bool) -> str | None:
        """Consider a failed round. If the next is the first without the flags, return the explanation."""
        failed_before, self._failed_in_xla = self._failed_in_xla, culprit.get("is_in_xla", False)
        self._is_settled |= has_stepped
        if self._is_settled:
            return None
        if refusal := culprit.get("refusal_of_flags"):
            self._is_settled = self._is_without_flags = True
            return f"the compiler refused podctl's XLA flags, so all workers start without them: {refusal}"
        if self._failed_in_xla and self._is_without_flags:
            self._is_settled, self._is_without_flags = True, False
        elif self._failed_in_xla and (failed_before or culprit["is_final"]):
            self._is_without_flags = True
            return f"XLA failed, so all workers try without podctl's XLA flags: {culprit['message']}"
        return None

    def for_restart(self, culprit: Outcome, *, has_stepped: bool) -> Precautions:
        """A cached program may load and then crash, hang or raise. Only a new compile can rule that out."""
        may_recur = culprit["kind"] == HUNG or (
            bool(culprit["signature"]) and culprit.get("had_devices", False)
        )
        return Precautions(
            is_without_flags=self._is_without_flags,
            compiles_anew=culprit.get("is_in_xla", False) or (may_recur and not has_stepped),
        )
