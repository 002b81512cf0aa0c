"""What a check of the workers found, and how to fix it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from podctl.remote.ranges import format_workers, group_workers

Facts = TypeVar("Facts")
T = TypeVar("T")
Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    """`podctl doctor --json` prints a list of findings. Workers with the same finding share one object.

    The checks are:

    - `login`: A worker that cannot be reached is a problem.
    - `disk`: Under 2 GiB free is a problem, and under 10 GiB is a warning.
    - `clock`: A clock more than 2 s from this machine's is a warning.
    - `versions`: A system, kernel, `python3`, JAX, libtpu or torch that differs between workers is a
      warning.
    - `network`: A worker that cannot reach worker 0, or one of the 15 workers after it, is a problem.
    - `tpu`: Missing chips, a stale libtpu lock, and a process outside a run that holds the TPU are
      problems. An unwritable `/tmp/tpu_logs`, a low limit on locked memory, and disabled huge pages on v5e
      or later are warnings.
    """

    check: str
    """The name of the check."""
    level: Level
    """The severity. Any `problem` makes `doctor` exit with 1."""
    workers: list[int]
    """The workers that the finding applies to."""
    message: str
    """What was found."""
    fix: str | None = None
    """What to do about it, often a command. Null if there is nothing to do."""


def exec_line(pod: str, workers: Iterable[int], line: str) -> str:
    return f"podctl exec --pod {pod} --workers {format_workers(workers)} -- '{line}'"


def grouped(facts: Mapping[int, Facts], judge: Callable[[Facts], T | None]) -> Iterable[tuple[T, list[int]]]:
    """The workers, by what `judge` makes of their facts, where that is anything."""
    verdicts = {index: judge(fact) for index, fact in facts.items()}
    return group_workers({index: verdict for index, verdict in verdicts.items() if verdict}).items()
