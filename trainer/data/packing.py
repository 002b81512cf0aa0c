"""Best-fit packing of a block of rows. Saved positions depend on every choice made here.

Grain's packer closes all its rows as soon as one document fits in none. Here they are first packed again,
longest document first, which gathers the gaps into room for more. `benchmarks/input.py` compares the two.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trainer.data.mixing import Mixer
from trainer.data.segments import Segment, permutation

BLOCK_ROWS = 128
_GOOD_ENOUGH_PADDING = 0.005


class Packed(NamedTuple):
    size: int
    order: int  # in which it was drawn
    source: int
    segment: Segment


Row = list[Packed]


class _Rows:
    def __init__(self, limit: int, length: int, max_segments: int) -> None:
        self.limit, self.length, self.max_segments = limit, length, max_segments
        self.rows: list[Row] = []
        # For each row that can take more, its free tokens and its index in one number. Sorted.
        self._gaps: list[int] = []

    def add(self, item: Packed) -> bool:
        """To the row that it fills best."""
        gaps, needed = self._gaps, item.size * BLOCK_ROWS
        if gaps and gaps[-1] >= needed:
            gap = gaps.pop(bisect.bisect_left(gaps, needed))
        elif len(self.rows) < self.limit:
            gap = self.length * BLOCK_ROWS + len(self.rows)
            self.rows.append([])
        else:
            return False
        row = self.rows[gap % BLOCK_ROWS]
        row.append(item)
        if gap - needed >= BLOCK_ROWS and len(row) < self.max_segments:
            bisect.insort(gaps, gap - needed)
        return True

    def repacked(self) -> "_Rows":
        again = _Rows(len(self.rows), self.length, self.max_segments)
        if not all(map(again.add, sorted(itertools.chain(*self.rows), reverse=True))):
            return self
        again.limit = self.limit
        return again

    @property
    def padding(self) -> float:
        return 1 - sum(item.size for row in self.rows for item in row) / (len(self.rows) * self.length)


def pack_block(mixer: Mixer, limit: int, length: int, max_segments: int, key: object | None) -> list[Row]:
    """Up to `limit` rows, or none once the lane has ended. `key` seeds their order; None keeps it.

    A block ends with its epoch, so that no document is repeated before all have been seen.
    """
    if mixer.head is None:
        return []
    rows, drawn = _Rows(limit, length, max_segments), 0
    weights = mixer.weights
    epochs = [(mixer.streams[index], mixer.streams[index].epoch) for index in weights]

    def has_wrapped() -> bool:
        for stream, epoch in epochs:
            if stream.epoch == epoch:
                return False
        return mixer.weights == weights

    def fill(*, within_epoch: bool) -> None:
        nonlocal drawn
        while (head := mixer.head) is not None and not (within_epoch and has_wrapped()):
            if not rows.add(Packed(len(head) - 1, drawn, mixer.source, head)):
                return
            drawn += 1
            mixer.advance()

    fill(within_epoch=True)
    rows = rows.repacked()
    fill(within_epoch=True)
    in_epoch = drawn
    if mixer.head is not None and has_wrapped():
        # The next epoch fills the gaps. A few more rows give more chances of a good fit.
        for count in range(len(rows.rows), min(len(rows.rows) * 5 // 4, limit) + 1):
            rows.limit = count
            fill(within_epoch=False)
            if rows.padding < _GOOD_ENOUGH_PADDING:
                break
    packed = [sorted(row, key=operator.attrgetter("order")) for row in rows.rows]
    if key is None:
        return sorted(packed, key=lambda row: row[0].order)
    packed = [packed[index] for index in permutation(len(packed), key)]
    early, late = (
        [row for row in packed if (row[-1].order >= in_epoch) == is_late] for is_late in (False, True)
    )
    return [*_evenly_mixed(early, len(mixer.streams)), *_evenly_mixed(late, len(mixer.streams))]


def _evenly_mixed(rows: list[Row], sources: int) -> Iterable[Row]:
    """Packing by length tends to part the sources. This order keeps their shares over a few steps too."""
    if sources == 1 or len(rows) < 3:
        return rows
    tokens = np.zeros((len(rows), sources), np.int64)
    for index, row in enumerate(rows):
        for item in row:
            tokens[index, item.source] += item.size
    # Whole numbers, so that every machine makes the same choices.
    surplus = tokens - tokens.sum(axis=1, keepdims=True) * tokens.sum(axis=0) // tokens.sum()
    # A random start, or all lanes would lean to the same source at the same step.
    balance = (surplus[0] - surplus[1]) // 2
    waiting, ordered = list(range(len(rows))), []
    while waiting:
        best = waiting.pop(int(np.abs(surplus[waiting] + balance).sum(axis=1).argmin()))
        balance = balance + surplus[best]
        ordered.append(rows[best])
    return ordered
