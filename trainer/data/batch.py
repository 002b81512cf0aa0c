"""What the input gives the loop at each step."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

FIELDS = ("inputs", "targets", "segments", "positions")
EXAMPLE_FIELDS = (*FIELDS, "trained")  # of post-training: whether each target counts

# Each lane's state, by the lane's number as a string.
Positions = dict[str, Any]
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

    @property
    def is_empty(self) -> bool:
        return not self.fields["segments"].any()


def joined(parts: Sequence[HostBatch]) -> HostBatch:
    if len(parts) == 1:
        return parts[0]
    return HostBatch(
        {name: np.concatenate([part.fields[name] for part in parts]) for name in parts[0].fields},
        {lane: position for part in parts for lane, position in part.positions.items()},
        {lane: tallies for part in parts for lane, tallies in part.tallies.items()},
        [row for part in parts for row in part.sources],
        [row for part in parts for row in part.examples],
    )


def lane_totals(hosts: Iterable[Mapping[str, Tallies]]) -> Tallies:
    """A lane that several hosts read counts once."""
    by_lane = {lane: tallies for host in hosts for lane, tallies in host.items()}
    return [dict(sum(map(Counter, source), Counter())) for source in zip(*by_lane.values(), strict=True)]
