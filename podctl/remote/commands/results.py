"""The output and result of a command on a worker. `run.py` is separate, since paramiko imports slowly."""

from dataclasses import dataclass
from typing import Protocol

from trainer.spec.errors import UserError, WorkError

STDOUT, STDERR = "stdout", "stderr"


@dataclass(frozen=True)
class CommandExit:
    exit_code: int | None  # None if the outcome is unknown
    problem: UserError | None = None


class Listener(Protocol):
    """A receiver of the commands' output and results. It is called from one thread per worker."""

    def output(self, worker: int, stream: str, data: bytes) -> None: ...

    def ended(self, worker: int, ending: CommandExit) -> None: ...


class ConnectionLost(WorkError):
    pass


def unknown_outcome() -> WorkError:
    return WorkError(
        "the connection was lost, so the outcome is unknown.",
        hint="The command may have run, and may still be running. podctl never starts it a second time.",
    )
