from __future__ import annotations


class Refusal(Exception):
    """A failure with a known cause. The control node adds the worker's name and shows it."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint
