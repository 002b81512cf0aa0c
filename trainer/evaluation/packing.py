"""Pack log-likelihood requests into rows of one width. Requests that share a context hold it only once.

A group is laid out in its row as the context, and then each continuation without its last token. A
continuation attends to the context and to itself: one span, with a gap over the earlier continuations.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

WIDTH_MULTIPLE = 128
_WIDTHS_TRIED = 8

Ids = Sequence[int]
Request = tuple[Ids, Ids]  # a context and its continuation, neither empty


class Group(NamedTuple):
    context: Ids
    continuations: list[Ids]
    numbers: list[int]  # the number of each continuation's request

    @property
    def size(self) -> int:
        """A row has as many places for targets as for inputs, and one-token answers need more of those."""
        targets = sum(map(len, self.continuations))
        return max(len(self.context) + targets - len(self.continuations), targets)


Row = list[Group]


def padded_width(size: int) -> int:
    return -(-size // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


def pack(requests: Sequence[Request], dim: int) -> tuple[list[Row], int]:
    """Return the rows and their width, chosen to minimize the work for a model that is `dim` wide."""
    by_context = defaultdict(list)
    for number, (context, _) in enumerate(requests):
        by_context[tuple(context)].append(number)
    groups = [Group(ids, [requests[n][1] for n in numbers], numbers) for ids, numbers in by_context.items()]
    least = padded_width(max(len(context) + len(rest) - 1 for context, rest in requests))
    step = padded_width(least // _WIDTHS_TRIED)
    widths = [least + step * count for count in range(_WIDTHS_TRIED + 1)]
    choices = ((_best_fit(groups, width), width) for width in widths)
    # Attention costs about as much as all else once a row is three times as long as the model is wide.
    return min(choices, key=lambda choice: len(choice[0]) * choice[1] * (1 + choice[1] / (3 * dim)))


def _best_fit(groups: list[Group], width: int) -> list[Row]:
    rows: list[Row] = []
    gaps: list[tuple[int, int]] = []  # (free places, row), sorted
    parts = [(part.size, part) for group in groups for part in _split(group, width)]
    for size, part in sorted(parts, key=lambda pair: -pair[0]):
        if (at := bisect.bisect_left(gaps, (size, 0))) < len(gaps):
            free, row = gaps.pop(at)
        else:
            free, row = width, len(rows)
            rows.append([])
        rows[row].append(part)
        bisect.insort(gaps, (free - size, row))
    return rows


def _split(group: Group, width: int) -> Iterator[Group]:
    if group.size <= width:
        yield group
        return
    part = Group(group.context, [], [])
    for continuation, number in zip(group.continuations, group.numbers, strict=True):
        grown = Group(group.context, [*part.continuations, continuation], [*part.numbers, number])
        if grown.size > width:
            yield part
            grown = Group(group.context, [continuation], [number])
        part = grown
    yield part


def row_fields(rows: Sequence[Row], count: int, width: int, window: int | None) -> dict[str, np.ndarray]:
    """Build a batch's fields. Each is [count, width], and `spans` has a further axis of 4.

    `targets` holds a row's continuations end to end, and `sources` the place of the input before each.
    """
    fields = {
        name: np.zeros((count, width), np.int32)
        for name in ("inputs", "positions", "is_real", "targets", "sources")
    }
    places = np.arange(width)
    spans = np.tile(places[None, :, None], (count, 1, 4)).astype(np.int32)  # Padding sees only itself.
    for number, row in enumerate(rows):
        row_arrays = {name: field[number] for name, field in fields.items()}
        end = scored = 0
        for context, continuations, _ in row:
            start, context_end = end, end + len(context)
            for run, continuation in [(context, None), *((ids[:-1], ids) for ids in continuations)]:
                here, gap = slice(end, end + len(run)), (context_end, max(end, context_end))
                skipped = gap[1] - gap[0]
                positions = places[here] - start - skipped
                earliest = start + np.maximum(positions + 1 - (window or width), 0)
                spans[number, here, 0] = np.where(earliest < context_end, earliest, earliest + skipped)
                spans[number, here, 2:] = gap
                row_arrays["inputs"][here] = run
                row_arrays["positions"][here] = positions
                row_arrays["is_real"][here] = 1
                if continuation is not None:
                    places_scored = slice(scored, scored + len(continuation))
                    row_arrays["targets"][places_scored] = continuation
                    row_arrays["sources"][places_scored] = [context_end - 1, *places[here]]
                    scored += len(continuation)
                end += len(run)
    return fields | {"spans": spans}


def target_places(row: Row) -> Iterator[tuple[int, slice]]:
    """Yield each request's number, and where its tokens lie in the row's `targets`."""
    end = 0
    for _, continuations, numbers in row:
        for continuation, number in zip(continuations, numbers, strict=True):
            yield number, slice(end, end := end + len(continuation))
