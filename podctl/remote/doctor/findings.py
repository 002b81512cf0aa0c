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
    check: str
    level: Level
    workers: list[int]
    message: str
    fix: str | None = None


def exec_line(pod: str, workers: Iterable[int], line: str) -> str:
    return f"podctl exec --pod {pod} --workers {format_workers(workers)} -- '{line}'"


def grouped(facts: Mapping[int, Facts], judge: Callable[[Facts], T | None]) -> Iterable[tuple[T, list[int]]]:
    """The workers, by what `judge` makes of their facts, where that is anything."""
    verdicts = {index: judge(fact) for index, fact in facts.items()}
    return group_workers({index: verdict for index, verdict in verdicts.items() if verdict}).items()
