"""Cut a source's files into one share for each lane."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.data.storage import DataFile
from trainer.spec.files import format_of

# Line files are read in blocks of this size, in shuffled order. Saved positions depend on both numbers.
_BLOCK_BYTES = 8 << 20
_SNAP_DIVISOR = 10


@dataclass(frozen=True)
class Piece:
    """The records of `file` whose place, as a byte offset, is in [start, end)."""

    file: DataFile
    start: int
    end: int


def stable_hash(*parts: object) -> int:
    """64 bits that are the same on every machine and Python."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest())


def lane_pieces(files: Sequence[DataFile], lane: int, lanes: int, epoch: int, seed: int) -> list[Piece]:
    """What `lane` reads in `epoch`, in order. Over all lanes, that is every record once.

    The files are laid end to end and cut into equal shares. Lanes move on to the next share with
    each epoch, so a share with few records is seen no more often than one with many.
    """
    edges = [0, *itertools.accumulate(file.size for file in files)]
    share = (lane + epoch) % lanes
    low, high = _boundary(edges, share, lanes), _boundary(edges, share + 1, lanes)
    pieces = []
    for index in range(bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high)):
        file = files[index]
        start, end = max(low - edges[index], 0), min(high - edges[index], file.size)
        in_blocks = file.seekable and format_of(file.path) != "parquet"
        size = _BLOCK_BYTES if in_blocks else max(file.size, 1)
        pieces += [Piece(file, first, min(first + size, end)) for first in range(start, end, size)]
    order = sorted(range(len(pieces)), key=lambda index: stable_hash(seed, epoch, share, index))
    return [pieces[index] for index in order]


def _boundary(edges: list[int], share: int, lanes: int) -> int:
    """Where a share starts. A nearby file edge wins, so that two lanes need not fetch the same file."""
    exact = edges[-1] * share // lanes
    after = bisect.bisect_left(edges, exact)
    nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - exact))
    return nearest if abs(nearest - exact) * lanes * _SNAP_DIVISOR < edges[-1] else exact
