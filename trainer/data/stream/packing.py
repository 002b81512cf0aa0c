"""Sequence packing: online best fit, then a subset-sum repack of the rows that still have gaps.

Each segment goes to the open row that it fills best. Grain's packer closes all its rows as soon as a segment
fits in none. Here the rows with gaps are first repacked, each as full as a subset sum can make it, which
merges the gaps into room for more. This example has two rows of 10 tokens:

>>> rows = _Rows(limit=2, length=10, max_segments=8)
>>> [rows.add(Packed(size, order, 0, None)) for order, size in enumerate([6, 3, 4, 5, 2])]
[True, True, True, True, False]
>>> [[item.size for item in row] for row in rows.rows]  # two gaps of 1
[[6, 3], [4, 5]]
>>> rows.repack()
>>> [[item.size for item in row] for row in rows.rows]  # one gap of 2, where the last segment fits
[[6, 4], [5, 3]]

Best fit costs a binary search for each segment, and a repack a shift of a row's length in bits.
Saved positions depend on every choice made here. `benchmarks/input.py` compares it with Grain's.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trainer.data.stream.mixing import Mixer
from trainer.data.stream.segments import Segment, permutation

BLOCK_ROWS = 128
_MAX_REPACKS = 3
_TOKENS_PER_SPARE_TOKEN = 1024  # A row with this little padding counts as full.
_GOOD_ENOUGH_PADDING = 0.005


class Packed(NamedTuple):
    size: int
    order: int  # its place in the order of drawing
    source: int
    segment: Segment


Row = list[Packed]
_SIZE, _ORDER = operator.attrgetter("size"), operator.attrgetter("order")


class _Rows:
    def __init__(self, limit: int, length: int, max_segments: int) -> None:
        self.limit, self._length, self._max_segments = limit, length, max_segments
        self._slack = length // _TOKENS_PER_SPARE_TOKEN
        self.rows: list[Row] = []
        # This sorted list has `free tokens * BLOCK_ROWS + index` for each row that can take more.
        self._gaps: list[int] = []

    @property
    def room(self) -> int:
        return sum(gap // BLOCK_ROWS for gap in self._gaps)

    def add(self, item: Packed) -> bool:
        """Add the item to the row that it fills best. Return False if it fits in none."""
        gaps, needed = self._gaps, item.size * BLOCK_ROWS
        if gaps and gaps[-1] >= needed:
            gap = gaps.pop(bisect.bisect_left(gaps, needed))
        elif len(self.rows) < self.limit:
            gap = self._length * BLOCK_ROWS + len(self.rows)
            self.rows.append([])
        else:
            return False
        row = self.rows[gap % BLOCK_ROWS]
        row.append(item)
        if gap - needed >= BLOCK_ROWS and len(row) < self._max_segments:
            bisect.insort(gaps, gap - needed)
        return True

    def repack(self) -> None:
        """Pack the rows that have gaps anew, each as full as can be, unless that takes more rows."""
        loose = {gap % BLOCK_ROWS for gap in self._gaps if gap // BLOCK_ROWS > self._slack}
        items = sorted(itertools.chain(*(self.rows[index] for index in loose)), reverse=True)
        fresh: list[Row] = []
        while items and len(fresh) < len(loose):
            fresh.append(self._take_fullest(items))
        if not items:
            self.rows = [row for index, row in enumerate(self.rows) if index not in loose] + fresh
            self._gaps = sorted(
                free * BLOCK_ROWS + index
                for index, row in enumerate(self.rows)
                if len(row) < self._max_segments and (free := self._length - sum(map(_SIZE, row)))
            )

    def _take_fullest(self, items: list[Packed]) -> Row:
        """Remove and return a row: the longest item, and others that best fill it. `items` is sorted."""
        row = [items.pop(0)]
        free = self._length - row[0].size
        first = bisect.bisect_left(items, -free, key=lambda item: -item.size)
        # Subset sum, as bitsets: bit s of sums[n] is set if some of the n items from `first` on add up to s.
        sums, reachable = [1], 1
        fitting, full = (2 << free) - 1, 1 << max(free - self._slack, 0)
        for item in items[first:]:
            if reachable >= full:
                break
            reachable = (reachable | reachable << item.size) & fitting
            sums.append(reachable)
        total, count = reachable.bit_length() - 1, len(sums)
        while total and len(row) < self._max_segments:
            reaches_total = (1 << total).__and__
            count = bisect.bisect_left(sums, 1, hi=count, key=reaches_total)
            row.append(items.pop(first + count - 1))
            total -= row[-1].size
        return row


def pack_block(mixer: Mixer, limit: int, length: int, max_segments: int, key: object | None) -> list[Row]:
    """Return up to `limit` rows, or none once the lane has ended. `key` seeds their order, unless None.

    A block ends with its epoch, so that almost no document is repeated before all have been seen.
    """
    if mixer.head is None or not limit:
        return []
    rows, drawn, weights = _Rows(limit, length, max_segments), 0, mixer.weights
    epochs = [(mixer.streams[index], mixer.streams[index].epoch) for index in weights]

    def has_wrapped() -> bool:
        for stream, epoch in epochs:
            if stream.epoch == epoch:
                return False
        return mixer.weights == weights

    def fill(*, within_epoch: bool) -> int | None:
        """Add segments until one does not fit, and return its size. Return None if they end first."""
        nonlocal drawn
        while (head := mixer.head) is not None and not (within_epoch and has_wrapped()):
            if not rows.add(Packed(len(head) - 1, drawn, mixer.source, head)):
                return len(head) - 1
            drawn += 1
            mixer.advance()
        return None

    refused = fill(within_epoch=True)
    for _ in range(_MAX_REPACKS):
        if refused is not None and refused > rows.room:
            break
        before = drawn
        rows.repack()
        refused = fill(within_epoch=True)
        if drawn == before:
            break
    in_epoch = drawn
    if mixer.head is not None and has_wrapped():
        # The next epoch fills the gaps. A few more rows give more chances of a good fit.
        for count in range(len(rows.rows), min(len(rows.rows) * 5 // 4, limit) + 1):
            rows.limit = count
            fill(within_epoch=False)
            if rows.room < _GOOD_ENOUGH_PADDING * count * length:
                break
    return _in_order(rows.rows, in_epoch, len(mixer.streams), key)


def tokens_in_a_row(sizes: Iterable[int], length: int, max_segments: int) -> float:
    rows = _Rows(BLOCK_ROWS, length, max_segments)
    for order, size in enumerate(sizes):
        if not rows.add(item := Packed(size, order, 0, np.empty(0, np.int32))):
            rows.repack()
            if not rows.add(item):
                break
    return sum(item.size for row in rows.rows for item in row) / len(rows.rows)


def pack_in_order(items: Iterable[Packed], length: int, max_segments: int) -> list[Row]:
    """Pack by next fit, which is good enough for the small amount of held-out text."""
    rows: list[Row] = []
    free = 0
    for item in items:
        if not rows or item.size > free or len(rows[-1]) == max_segments:
            rows.append([])
            free = length
        rows[-1].append(item)
        free -= item.size
    return rows


def _in_order(rows: list[Row], in_epoch: int, sources: int, key: object | None) -> list[Row]:
    rows = [sorted(row, key=_ORDER) for row in rows]
    if key is None:
        return sorted(rows, key=lambda row: row[0].order)
    rows = [rows[index] for index in permutation(len(rows), key)]
    early = [row for row in rows if row[-1].order < in_epoch]
    late = [row for row in rows if row[-1].order >= in_epoch]
    return [*_evenly_mixed(early, sources), *_evenly_mixed(late, sources)]


def _evenly_mixed(rows: list[Row], sources: int) -> Iterable[Row]:
    """Order the rows to keep the sources' shares over a few steps, since packing tends to separate them."""
    if sources == 1 or len(rows) < 3:
        return rows
    tokens = np.zeros((len(rows), sources), np.int64)
    for index, row in enumerate(rows):
        for item in row:
            tokens[index, item.source] += item.size
    # Integer arithmetic makes every machine choose alike.
    surplus = tokens - tokens.sum(axis=1, keepdims=True) * tokens.sum(axis=0) // tokens.sum()
    # Start from a random imbalance, or all lanes would favour the same source at the same step.
    balance = (surplus[0] - surplus[1]) // 2
    waiting, ordered = list(range(len(rows))), []
    while waiting:
        best = waiting.pop(int(np.abs(surplus[waiting] + balance).sum(axis=1).argmin()))
        balance = balance + surplus[best]
        ordered.append(rows[best])
    return ordered
