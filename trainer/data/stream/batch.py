"""What the input gives the loop at each step."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import Cursor


class WindowStart(TypedDict):
    """Where a source's shuffle window began."""

    epoch: int
    piece: int  # within the lane's share
    cursor: Cursor | None  # within the piece
    tally: dict[str, int]


class SourcePosition(TypedDict):
    window: WindowStart
    document: int  # within the shuffled window
    offset: int  # in tokens, within a document that is longer than a row
    # In a branch, as hexadecimal: bit n is set if its parent has trained on the nth segment from here.
    trained: NotRequired[str]


class MixPosition(TypedDict):
    since: int  # the step from which the present weights hold
    tokens: list[int]  # that each source has given since
    sources: list[SourcePosition]


class BlockStart(TypedDict):
    """Where the block of rows that is being given out began."""

    number: int
    limit: int  # on its rows
    mix: MixPosition


class LanePosition(TypedDict):
    step: int
    block: BlockStart
    rows: int  # of the block, that have been given


# The keys are the lanes' numbers.
Positions = dict[str, LanePosition]


FIELDS = ("inputs", "targets", "segments", "positions")  # which every task has

Tallies = list[dict[str, int]]  # one for each source; see `corpus.Tally`


@dataclass(frozen=True)
class HostBatch:
    """One step's rows from some of the lanes."""

    # Each field is [rows, time], in the order of the lanes. Segment 0 is padding; documents count from 1.
    fields: Mapping[str, NDArray[np.int32]]
    positions: Positions  # from which the next batch follows
    tallies: dict[str, Tallies] = field(default_factory=dict)  # of all that each lane has read, ahead of this
    sources: list[list[int]] = field(default_factory=list)  # of each row's segments or examples
    examples: list[list[Any]] = field(default_factory=list)  # of each row, in post-training
    stopped_by: frozenset[int] = frozenset()  # the sources whose `when_exhausted: stop` has ended a lane
    is_last: list[bool] = field(default_factory=list)  # for each row, whether its lane has no more

    @property
    def is_empty(self) -> bool:
        return not self.fields["segments"].any()


def joined(batches: Sequence[HostBatch]) -> HostBatch:
    if len(batches) == 1:
        return batches[0]
    return HostBatch(
        {name: np.concatenate([batch.fields[name] for batch in batches]) for name in batches[0].fields},
        {lane: position for batch in batches for lane, position in batch.positions.items()},
        {lane: tallies for batch in batches for lane, tallies in batch.tallies.items()},
        [row for batch in batches for row in batch.sources],
        [row for batch in batches for row in batch.examples],
        frozenset().union(*(batch.stopped_by for batch in batches)),
        [row for batch in batches for row in batch.is_last],
    )


def lane_totals(hosts: Iterable[Mapping[str, Tallies]]) -> Tallies:
    """A lane that several hosts read counts once."""
    by_lane = {lane: tallies for host in hosts for lane, tallies in host.items()}
    return [dict(sum(map(Counter, source), Counter())) for source in zip(*by_lane.values(), strict=True)]
