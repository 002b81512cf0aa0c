"""One lane: its sources mixed and packed into rows, with a position from which it resumes exactly."""

from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool

from trainer.data.stream.batch import BlockStart, HostBatch, LanePosition, Positions, SourcePosition
from trainer.data.stream.encoding import Encoding
from trainer.data.stream.mixing import Mixer
from trainer.data.stream.packing import BLOCK_ROWS, Row, pack_block
from trainer.data.stream.segments import ShardedSource

_MAX_LANES_OPENING = 16


class Lane:
    """Rows are packed a block at a time. A position is the block's start and the rows taken since."""

    def __init__(
        self, sources: Sequence[ShardedSource], number: int, position: LanePosition | None = None
    ) -> None:
        self._number, self._source = number, sources[0]
        self._step = position["step"] if position else 0
        self._mixer = Mixer(sources, number, position["block"]["mix"] if position else None)
        self._block: BlockStart = (
            position["block"] if position else {"number": 0, "limit": 0, "mix": self._mixer.position()}
        )
        self._rows = self._pack() if position else []
        self._consumed = position["rows"] if position else 0

    def next_rows(self, count: int) -> list[Row]:
        """Return the next step's rows, which are fewer than `count` once the lane has ended."""
        self._step += 1
        rows: list[Row] = []
        while len(rows) < count:
            if self._consumed >= len(self._rows):
                change = self._mixer.go_to_step(self._step)
                # A block ends where the weights change.
                room = BLOCK_ROWS if change is None else (change - self._step) * count - len(rows)
                number, mix = self._block["number"] + 1, self._mixer.position()
                self._block = {"number": number, "limit": min(room, BLOCK_ROWS), "mix": mix}
                self._rows, self._consumed = self._pack(), 0
                if not self._rows:
                    break
            more = self._rows[self._consumed : self._consumed + count - len(rows)]
            rows += more
            self._consumed += len(more)
        return rows

    def position(self) -> LanePosition:
        return {"step": self._step, "block": self._block, "rows": self._consumed}

    def source_positions(self) -> list[SourcePosition]:
        """Return positions from which each source yields only what is not yet in a batch, in any mix."""
        consumed = {item.order for row in self._rows[: self._consumed] for item in row}
        drawn = sorted((item.order, item.source) for row in self._rows for item in row)
        positions = []
        for index, start in enumerate(self._block["mix"]["sources"]):
            trained, bit = int(start.get("trained", "0"), 16), 1
            for order in (order for order, source in drawn if source == index):
                while trained & bit:  # That segment was skipped, and so never drawn.
                    bit <<= 1
                if order in consumed:
                    trained |= bit
                bit <<= 1
            positions.append(start.copy())
            positions[-1]["trained"] = f"{trained:x}"
        return positions

    @property
    def stopped_by(self) -> list[int]:
        return self._mixer.stopped_by

    @property
    def has_ended(self) -> bool:
        return self._mixer.head is None and self._consumed >= len(self._rows)

    def tallies(self) -> list[dict[str, int]]:
        return [dict(stream.tally) for stream in self._mixer.streams]

    def _pack(self) -> list[Row]:
        source, data = self._source, self._source.data
        key = (
            (source.corpus.seed, "rows", self._number, self._block["number"]) if source.is_shuffled else None
        )
        return pack_block(self._mixer, self._block["limit"], source.row_length, data.segment_limit, key)


def open_lanes(
    sources: Sequence[ShardedSource], numbers: Sequence[int], positions: Positions | None
) -> dict[int, Lane]:
    """Open the lanes in parallel, since each waits for its files, and some can share fetched bytes."""

    def open_lane(number: int) -> Lane:
        return Lane(sources, number, positions[str(number)] if positions else None)

    # Unlike an executor, a ThreadPool does not wait for the other lanes once one has failed.
    with ThreadPool(max(min(len(numbers), _MAX_LANES_OPENING), 1)) as threads:
        return dict(zip(numbers, threads.imap(open_lane, numbers), strict=True))


def padded_rows(rows: list[Row], count: int) -> list[Row]:
    return rows + [[]] * (count - len(rows))


def batches_of(lanes: Mapping[int, Lane], rows_per_lane: int, encoding: Encoding) -> Iterator[HostBatch]:
    while True:
        rows: list[Row] = []
        for lane in lanes.values():
            rows += padded_rows(lane.next_rows(rows_per_lane), rows_per_lane)
        yield HostBatch(
            encoding.batch_fields(rows),
            {str(number): lane.position() for number, lane in lanes.items()},
            {str(number): lane.tallies() for number, lane in lanes.items()},
            [[item.source for item in row] for row in rows],
            [[item.segment for item in row] for row in rows] if encoding.make_example else [],
            frozenset(source for lane in lanes.values() for source in lane.stopped_by),
            [lane.has_ended for lane in lanes.values() for _ in range(rows_per_lane)],
        )
