"""Parquet. Only the needed columns of the needed row groups are fetched."""

from collections.abc import Iterator

import pyarrow.parquet

from trainer.data.formats.columns import ROWS_AT_A_TIME, choose_columns, records_of
from trainer.data.formats.reader import Cursor, Entry, Reader

_BUFFER_BYTES = 4 << 20


class ParquetReader(Reader):
    """Rows are taken to be spread evenly over the file's bytes. A cursor is the number of rows read."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        piece = self.piece
        with self.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_BUFFER_BYTES)
            columns = choose_columns(self, table.schema_arrow)
            first, last = (table.metadata.num_rows * at // piece.file.size for at in (piece.start, piece.end))
            self._rows = range(first, last)
            first = first if cursor is None else cursor
            group_end = 0
            for group in range(table.num_row_groups):
                row, group_end = group_end, group_end + table.metadata.row_group(group).num_rows
                if max(row, first) >= min(group_end, last):
                    continue
                for batch in table.iter_batches(ROWS_AT_A_TIME, [group], columns, use_threads=False):
                    low, high = max(row, first), min(row + len(batch), last)
                    if low < high:
                        records = records_of(batch[low - row : high - row], self.wanted)
                        for number, record in enumerate(records, low + 1):
                            yield number, number, record
                    row += len(batch)
                    if row >= last:
                        return

    def place(self, number: int) -> str:
        return f"{self.path}, row {number}"

    def progress(self, number: int) -> float:
        return (number - self._rows.start) / len(self._rows)

    def largest_group(self) -> float:
        """As a part of the file."""
        with self.open() as stream:
            facts = pyarrow.parquet.read_metadata(stream)
        rows = [facts.row_group(group).num_rows for group in range(facts.num_row_groups)]
        return max(rows, default=0) / max(facts.num_rows, 1)
