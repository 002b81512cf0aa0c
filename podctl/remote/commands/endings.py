"""What a command on a worker gives. It is apart from `run`, whose SSH library takes long to import."""

from dataclasses import dataclass
from typing import Protocol

from trainer.spec.errors import UserError, WorkError

STDOUT, STDERR = "stdout", "stderr"


@dataclass(frozen=True)
class Ending:
    exit_code: int | None  # None: unknown
    problem: UserError | None = None


class Listener(Protocol):
    """Called from the workers' threads."""

    def output(self, worker: int, stream: str, data: bytes) -> None: ...

    def ended(self, worker: int, ending: Ending) -> None: ...


class ConnectionLost(WorkError):
    pass


def unknown_outcome() -> WorkError:
    return WorkError(
        "the connection was lost, so the outcome is unknown.",
        hint="The command may have run, and may still be running. podctl never starts it a second time.",
    )
