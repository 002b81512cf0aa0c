from __future__ import annotations

# A test keeps this equal to the trainer's.
TRANSIENT_STATUSES = (408, 429, *range(500, 600))


class Refusal(Exception):
    """A failure with a known cause. The control node adds the worker's name and shows it."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint
