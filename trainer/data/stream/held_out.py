"""The held-out text, in batches that each hold one source, so that each source gets a loss of its own."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer.data.stream.batch import HostBatch
from trainer.data.stream.lane import open_lanes, padded_rows
from trainer.data.stream.packing import Packed, Row, pack_in_order
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.segments import SegmentStream, ShardedSource
from trainer.data.tokenization.tokenizer import ByteCounter

LaneRows = dict[int, list[Row]]  # by lane


class TextTotals(NamedTuple):
    """Both fields are sums, and so do not depend on how the text is cut into rows and lanes."""

    size: int  # bytes of text in the tokens that count in the loss
    fingerprint: int


def held_out_rows(pipeline: Pipeline, lanes: Sequence[int]) -> list[LaneRows]:
    spec, held_out = pipeline.spec, pipeline.spec.data.held_out
    assert held_out is not None
    if held_out.tokens:
        # Read with one lane and a fixed seed, so that the text does not depend on the batch size.
        alone = replace(pipeline, spec=replace(spec, lanes=1, seed=0))
        sources = alone.sharded(alone.scored_corpora(), is_held_out=True)
        by_source = (_packed(pipeline, _first_tokens(source, held_out.tokens)) for source in sources)
        return [{lane: rows[lane :: spec.lanes] for lane in lanes} for rows in by_source]
    sources = pipeline.sharded(pipeline.scored_corpora(), is_held_out=True)
    mixed = {
        number: [
            row for _ in range(held_out.batches) for row in lane.next_rows(spec.batch_size // spec.lanes)
        ]
        for number, lane in open_lanes(sources, lanes, None).items()
    }
    if len(sources) == 1:
        return [mixed]
    return [
        {
            lane: _packed(pipeline, (item for row in rows for item in row if item.source == source))
            for lane, rows in mixed.items()
        }
        for source in range(len(sources))
    ]


def batches_from(pipeline: Pipeline, rows: LaneRows, longest: int) -> list[HostBatch]:
    """Pad every lane to `longest`, which is the most rows that any lane has on any host."""
    count, batches = pipeline.spec.batch_size // pipeline.spec.lanes, []
    encoding = pipeline.make_encoding()
    for start in range(0, longest, count):
        padded = [row for lane in rows.values() for row in padded_rows(lane[start : start + count], count)]
        examples = [[item.segment for item in row] for row in padded] if encoding.make_example else []
        batches.append(HostBatch(encoding.batch_fields(padded), {}, examples=examples))
    return batches


def text_totals(fields: Mapping[str, np.ndarray], text_bytes: ByteCounter) -> TextTotals:
    is_text = fields["segments"] > 0
    is_scored = fields.get("trained", is_text)[is_text] > 0
    pairs = fields["inputs"][is_text].astype(np.uint64) << 32 | fields["targets"][is_text].astype(np.uint64)
    distinct, counts = (array.tolist() for array in np.unique(pairs[is_scored], return_counts=True))
    size = sum(
        count * text_bytes.of(pair & 0xFFFFFFFF, pair >> 32)
        for pair, count in zip(distinct, counts, strict=True)
    )
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # These constants are from SplitMix64.
        pairs = (pairs ^ pairs >> 30) * np.uint64(multiplier)
    return TextTotals(size, int((pairs ^ pairs >> 31).sum()))


def _packed(pipeline: Pipeline, items: Iterator[Packed]) -> list[Row]:
    return pack_in_order(items, pipeline.spec.row_length, pipeline.spec.data.segment_limit)


def _first_tokens(source: ShardedSource, tokens: int) -> Iterator[Packed]:
    """Yield the first `tokens` tokens. The last document is cut to fit, but an example is never cut."""
    stream = SegmentStream(source, 0)
    for order in itertools.count():
        if (head := stream.head) is None:
            return
        segment = head[: tokens + 1] if isinstance(head, np.ndarray) else head
        yield Packed(len(segment) - 1, order, 0, segment)
        if (tokens := tokens - (len(segment) - 1)) <= 0:
            return
        stream.advance()
