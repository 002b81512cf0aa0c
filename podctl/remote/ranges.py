"""Sets of workers as people write them: `0,2-3`."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from trainer.spec.errors import RequestError

T = TypeVar("T")


def parse_workers(text: str, count: int) -> list[int]:
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise RequestError(
                f"--workers {text}: '{part}' is not a number or a range.", hint="For example: 0,2-3"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if last >= count:
            raise RequestError(
                f"--workers {text}: there is no worker {last}.", hint=f"The last is {count - 1}."
            )
        chosen.update(range(first, last + 1))
    return sorted(chosen)


def format_workers(indices: Iterable[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def name_workers(indices: Iterable[int]) -> str:
    listed = list(indices)
    return f"worker{'s' if len(listed) > 1 else ''} {format_workers(listed)}"


def group_workers(values: Mapping[int, T]) -> dict[T, list[int]]:
    groups: dict[T, list[int]] = {}
    for index in sorted(values):
        groups.setdefault(values[index], []).append(index)
    return groups


def fold_workers(texts: Mapping[int, str]) -> list[str]:
    """Return one line for each distinct text, so that a worker that differs stands out."""
    return [f"{name_workers(indices)}: {text}" for text, indices in group_workers(texts).items()]
