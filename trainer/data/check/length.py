"""Find the step at which finite data ends, for the learning-rate schedule.

A sample of each source estimates its size, and `draw` then predicts where each lane ends. If the run is
small, the lanes are also read through once, which gives the exact step. A run lasts as long as its longest
lane, and each lane's answer depends on that lane alone, so the result is the same on a pod of any size.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from trainer.data.check.scan import Scan, ScanRequest, sample
from trainer.data.sources.data_file import Piece
from trainer.data.stream.batch import LanePosition, Positions, SourcePosition
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.lane import Lane, open_lanes
from trainer.data.stream.mixing import count_epochs, draw, epochs_of
from trainer.data.stream.packing import tokens_in_a_row
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.segments import ShardedSource
from trainer.data.stream.shares import blocks_of, is_read_from_start, shard_files, share_of
from trainer.runtime.cluster import Cluster
from trainer.spec.recipe.schema import Recipe

_PLACES_SAMPLED, _MIN_BLOCK_BYTES = 16, 1 << 20
_RECORDS_AT_A_PLACE, _CHARACTERS_AT_A_PLACE = 10_000, 128 << 10
# A run within both limits is counted exactly. The second bounds the cost when a filter drops most records.
_MAX_TOKENS_COUNTED, _MAX_BYTES_COUNTED = 4 << 20, 64 << 20
_MARGIN = 2  # Data estimated to last this many times `train.steps` is assumed not to end.

_MEASURES = ("room", "segments", "documents")
Size = dict[str, float]  # each of `_MEASURES`, for one epoch of a source


class Length(NamedTuple):
    steps: int
    is_estimate: bool


def measure_length(
    recipe: Recipe, pipeline: Pipeline, lanes: Sequence[int], positions: Positions | None, cluster: Cluster
) -> Length | None:
    """Return None if the data lasts until `train.steps`. Every process must call this, with its lanes."""
    steps, data = recipe.train.steps, recipe.data
    if not _can_end(recipe):
        return None
    corpora = pipeline.training_corpora()
    for corpus in corpora.values():
        corpus.on_bad = lambda *_: None  # Training reports a bad record when it comes to it.
    sources = pipeline.sharded(corpora, is_held_out=False)
    sizes, row_tokens = cluster.broadcast(lambda: _survey(recipe, pipeline, corpora))
    shares = [_share_fractions(source) for source in sources]
    starts = {lane: positions[str(lane)] if positions else None for lane in lanes}
    done = positions[str(lanes[0])]["step"] if positions else 0
    ends = [_estimate(recipe, sources, sizes, shares, lane, starts[lane], row_tokens) for lane in lanes]
    last = max(*cluster.gather(max(ends)), done + 1)
    if last >= _MARGIN * steps:
        return None
    tokens = (min(last, steps) - done) * recipe.train.batch_size * row_tokens
    file_bytes = sum(file.size * (source.epochs or 0) for source in sources for file in source.corpus.files)
    if is_small := tokens <= _MAX_TOKENS_COUNTED and file_bytes <= _MAX_BYTES_COUNTED:
        opened = open_lanes(sources, lanes, positions).values()
        last = done + max(cluster.gather(max(_count(recipe, lane, steps - done) for lane in opened)))
    elif any(
        source.weight != 0 and not size["room"] for source, size in zip(data.sources, sizes, strict=True)
    ):
        return None  # A filter kept nothing of the sample, so nothing is known of that source's size.
    return Length(max(last, 1), is_estimate=not is_small) if last < steps else None


def _can_end(recipe: Recipe) -> bool:
    """Return whether the run would end early if each finite source held a single token."""
    limits = [epochs_of(source, recipe.data) for source in recipe.data.sources]
    left = [math.inf if limit is None else min(limit, 1) for limit in limits]
    return (
        draw(recipe, left, [1 / recipe.input_length] * len(left), recipe.train.steps)[1] < recipe.train.steps
    )


def _survey(recipe: Recipe, pipeline: Pipeline, corpora: dict[str, Corpus]) -> tuple[list[Size], float]:
    """Estimate each source's size, and the tokens in a packed row."""
    samples = [_sample(pipeline, key, corpus) for key, corpus in corpora.items()]
    sizes = [
        {name: sum(scale * scan.tally[name] for scale, scan in places) for name in _MEASURES}
        for places in samples
    ]
    epochs, _ = count_epochs(recipe, [size["room"] for size in sizes], [size["segments"] for size in sizes])
    # Data may be sorted by length, so the segments of each sampled place are packed separately.
    tokens, rows = 0.0, 0.0
    for place in zip(*samples, strict=True):
        drawn = [
            count * scale * scan.tally["room"] for count, (scale, scan) in zip(epochs, place, strict=True)
        ]
        streams = [
            _arrivals(scan.sizes or [], share) for share, (_, scan) in zip(drawn, place, strict=True) if share
        ]
        if streams:
            mixed = (size for _, size in heapq.merge(*streams))
            tokens += sum(drawn)
            rows += sum(drawn) / tokens_in_a_row(mixed, recipe.input_length, recipe.data.segment_limit)
    return sizes, tokens / rows if rows else recipe.input_length


def _arrivals(sizes: list[int], weight: float) -> Iterator[tuple[float, int]]:
    """Cycle through these sizes, each with the time at which a source of this weight would yield it."""
    totals = itertools.accumulate(itertools.cycle(sizes))
    return ((total / weight, size) for total, size in zip(totals, itertools.cycle(sizes)))


def _sample(pipeline: Pipeline, key: str, corpus: Corpus) -> list[tuple[float, Scan]]:
    """Scan evenly spaced places in the source. Each scan has a factor that scales it to its region."""
    part = sum(file.size for file in corpus.files) / _PLACES_SAMPLED
    if corpus.source.weight == 0 or not part:
        return [(0, Scan())] * _PLACES_SAMPLED
    pieces: list[Piece] = []
    for file in filter(lambda file: file.size, corpus.files):
        is_whole = is_read_from_start(file) or corpus.source.document == "file"
        pieces += blocks_of(file, file.size if is_whole else max(math.ceil(part), _MIN_BLOCK_BYTES))
    ends = list(itertools.accumulate(piece.size for piece in pieces))
    chosen = [pieces[bisect.bisect(ends, (number + 0.5) * part)] for number in range(_PLACES_SAMPLED)]

    def read(piece: Piece) -> tuple[Piece, Scan]:
        request = ScanRequest(key, piece, _RECORDS_AT_A_PLACE, _CHARACTERS_AT_A_PLACE)
        return piece, sample(pipeline, corpus, request)

    with ThreadPool(_PLACES_SAMPLED) as threads:
        scans = dict(threads.imap(read, dict.fromkeys(chosen)))
    return [(part / (piece.size * scans[piece].part_read), scans[piece]) for piece in chosen]


def _share_fractions(source: ShardedSource) -> list[float]:
    sizes = [sum(piece.size for piece in share) for share in shard_files(source.corpus.files, source.lanes)]
    return [size / (sum(sizes) or 1) for size in sizes]


def _estimate(
    recipe: Recipe,
    sources: Sequence[ShardedSource],
    sizes: Sequence[Size],
    shares: Sequence[list[float]],
    lane: int,
    position: LanePosition | None,
    row_tokens: float,
) -> int:
    """Estimate the lane's last step, by simulating a run in which every lane has as much data left."""
    lanes, left = recipe.lanes, []
    for index, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        if source.epochs is None or not size["room"]:
            left.append(math.inf if size["room"] else 0)
            continue
        rounds, more = divmod(source.epochs, lanes)  # In a round, the lane reads each share once.
        epochs = rounds + sum(shares[index][share_of(lane, lanes, epoch)] for epoch in range(more))
        epochs -= _epochs_drawn(position["block"]["mix"]["sources"][index], size) if position else 0
        left.append(max(epochs, 0) * size["room"] * lanes)
    # A position tells where the sources stood when the lane's latest block of rows began.
    start = position["step"] - position["rows"] * lanes / recipe.train.batch_size if position else 0
    densities = [size["segments"] / (size["room"] or 1) for size in sizes]
    return draw(recipe, left, densities, _MARGIN * recipe.train.steps, max(start, 0), row_tokens)[1]


def _epochs_drawn(position: SourcePosition, size: Size) -> float:
    documents = position["window"]["tally"].get("documents", 0) + position["document"]
    return (
        documents / size["documents"] + int(position.get("trained", "0"), 16).bit_count() / size["segments"]
    )


def _count(recipe: Recipe, lane: Lane, max_steps: int) -> int:
    count = recipe.train.batch_size // recipe.lanes
    return next((step for step in range(max_steps) if not lane.next_rows(count)), max_steps)
