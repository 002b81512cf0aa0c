"""Shard a source among the lanes: recursive bisection, with largest-first greedy partitioning at each level.

Files go, the largest first, to the lighter half of the lanes. Only if the halves then differ by over 10% is
a file cut. Each half is divided in the same way. Three compressed files of 60, 30 and 10 bytes, on two lanes:

>>> files = [DataFile(f"{name}.txt.gz", size, False) for name, size in zip("abc", (60, 30, 10))]
>>> shares = shard_files(files, lanes=2)
>>> [[(piece.file.path[0], piece.start, piece.end) for piece in share] for share in shares]
[[('a', 0, 50)], [('a', 50, 60), ('b', 0, 30), ('c', 0, 10)]]

Shares hold equal bytes and not equal records, so the lanes swap them each epoch:

>>> [[share_of(lane, 2, epoch) for lane in range(2)] for epoch in range(3)]
[[0, 1], [1, 0], [0, 1]]

Saved positions depend on every choice made here.
"""

import hashlib
from collections.abc import Iterator, Sequence

from trainer.data.sources.data_file import DataFile, Piece
from trainer.spec.sources.files import LINE_FORMATS, format_of, is_url

_MIN_LOCAL_BLOCK, _MIN_REMOTE_BLOCK, _USUAL_BLOCK = 4 << 10, 1 << 20, 8 << 20
_MIN_BLOCKS_PER_LANE, _MAX_BLOCKS_PER_LANE = 8, 256
_UNEVENNESS = 0.1  # the imbalance that is accepted to avoid cutting a file


def stable_hash(*parts: object) -> int:
    """Return a 64-bit hash that is the same on every machine and in every version of Python."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest())


def has_byte_ranges(file: DataFile) -> bool:
    """Return whether the file is plain lines, of which any range can be read for the cost of its bytes."""
    return file.seekable and format_of(file.path) in LINE_FORMATS


def is_read_from_start(file: DataFile) -> bool:
    """Return whether a lane must read the whole file to get the records of its piece."""
    return format_of(file.path) in ("csv", "tfrecord") or (
        format_of(file.path) in LINE_FORMATS and not file.seekable
    )


def blocks_of(file: DataFile, size: int) -> Iterator[Piece]:
    count = -(-file.size // size)
    return (Piece(file, file.size * n // count, file.size * (n + 1) // count) for n in range(count))


def shard_files(files: Sequence[DataFile], lanes: int) -> list[list[Piece]]:
    """Return one share for each lane, of about equal bytes. Together they hold every record once.

    Files of lines are assigned in blocks, so that every lane gets a sample of all of a sorted corpus.
    """
    share = sum(file.size for file in files) // lanes
    block = max(min(share // _MIN_BLOCKS_PER_LANE, _USUAL_BLOCK), share // _MAX_BLOCKS_PER_LANE)
    pieces: list[Piece] = []
    for file in files:
        least = _MIN_REMOTE_BLOCK if is_url(file.path) else _MIN_LOCAL_BLOCK
        pieces += blocks_of(file, max(block, least) if has_byte_ranges(file) else max(file.size, 1))
    order = {file.path: index for index, file in enumerate(files)}
    return [
        sorted(assigned, key=lambda piece: (order[piece.file.path], piece.start))
        for assigned in _halve(pieces, lanes, share)
    ]


def _halve(pieces: list[Piece], lanes: int, share: int) -> list[list[Piece]]:
    """Split recursively. Hosts hold consecutive lanes, so they seldom need to share a file."""
    if lanes == 1:
        return [pieces]
    counts = (lanes // 2, lanes - lanes // 2)
    halves: tuple[list[Piece], list[Piece]] = ([], [])
    sizes = [0, 0]
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        side = int(sizes[1] * counts[0] <= sizes[0] * counts[1]) if any(sizes) else 0
        halves[side].append(piece)
        sizes[side] += piece.size
    if any(
        abs(size - count * share) > _UNEVENNESS * count * share
        for size, count in zip(sizes, counts, strict=True)
    ):
        heavy = int(sizes[1] * counts[0] > sizes[0] * counts[1])
        excess = sizes[heavy] - sum(sizes) * counts[heavy] // lanes
        while excess:
            last = halves[heavy].pop()  # the smallest
            cut = max(last.end - excess, last.start)
            halves[1 - heavy].append(Piece(last.file, cut, last.end))
            if cut > last.start:
                halves[heavy].append(Piece(last.file, last.start, cut))
            excess -= last.end - cut
    return [*_halve(halves[0], counts[0], share), *_halve(halves[1], counts[1], share)]


def share_of(lane: int, lanes: int, epoch: int) -> int:
    """A lane has each share once in `lanes` epochs, so a share with few records is not seen more often.

    XOR keeps neighbouring shares, which may have a file in common, on neighbouring lanes.
    """
    run = lanes & -lanes  # the largest power of two that divides `lanes`
    return (lane // run + epoch // run) % (lanes // run) * run + (lane ^ epoch) % run
