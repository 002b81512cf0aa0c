"""A host's batch for one step, and the data positions that a checkpoint stores."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import Cursor


class WindowStart(TypedDict):
    epoch: int
    piece: int  # within the lane's share
    cursor: Cursor | None  # within the piece
    tally: dict[str, int]


class SourcePosition(TypedDict):
    window: WindowStart
    document: int  # within the shuffled window
    offset: int  # in tokens, within a document that is longer than a row
    # Only a branch has this hexadecimal mask. Bit n is set if the parent trained on the nth next segment.
    trained: NotRequired[str]


class MixPosition(TypedDict):
    since: int  # the step at which the present weights took effect
    tokens: list[int]  # drawn from each source since that step
    sources: list[SourcePosition]


class BlockStart(TypedDict):
    number: int
    limit: int  # the most rows that the block may have
    mix: MixPosition


class LanePosition(TypedDict):
    step: int
    block: BlockStart
    rows: int  # the rows of the block that are already in batches


Positions = dict[str, LanePosition]  # by the lane's number

START = SourcePosition(window={"epoch": 0, "piece": 0, "cursor": None, "tally": {}}, document=0, offset=0)

FIELDS = ("inputs", "targets", "segments", "positions")  # Every task's batch has these.

Tallies = list[dict[str, int]]  # one for each source; see `corpus.Tally`


@dataclass(frozen=True)
class HostBatch:
    # Each field is [rows, time], in the order of the lanes. Segment 0 is padding; documents count from 1.
    fields: Mapping[str, NDArray[np.int32]]
    positions: Positions  # where the next batch starts
    tallies: dict[str, Tallies] = field(default_factory=dict)  # by lane, including what was read ahead
    sources: list[list[int]] = field(default_factory=list)  # the source of each row's segments or examples
    examples: list[list[Any]] = field(default_factory=list)  # each row's examples, in post-training
    stopped_by: frozenset[int] = frozenset()  # the sources whose `when_exhausted: stop` has ended a lane
    is_last: list[bool] = field(default_factory=list)  # for each row, whether its lane has no more

    @property
    def is_empty(self) -> bool:
        return not self.fields["segments"].any()


def join_batches(batches: Sequence[HostBatch]) -> HostBatch:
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
