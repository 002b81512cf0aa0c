"""What the readers of Parquet and Arrow share."""

from collections.abc import Iterator

import pyarrow

from trainer.data.formats.reader import BadRecord, Reader, Record, not_utf8

ROWS_AT_A_TIME = 256


def choose_columns(reader: Reader, schema: pyarrow.Schema) -> list[str]:
    wanted = reader.wanted.fields
    chosen = [name for name in schema.names if wanted is None or name.partition(".")[0] in wanted]
    chosen = chosen or schema.names[:1]  # so that there are rows, which then lack the field
    reader.unread_fields = [name for name in schema.names if name not in chosen]
    return chosen


def records_of(batch: pyarrow.RecordBatch) -> Iterator[Record | BadRecord]:
    # Asking for maps as dicts slows every column down.
    maps = "lossy" if any("map<" in str(kind) for kind in batch.schema.types) else None
    for start in range(0, len(batch), ROWS_AT_A_TIME):
        part = batch.slice(start, ROWS_AT_A_TIME)
        try:
            yield from part.to_pylist(maps_as_pydicts=maps)
        except UnicodeDecodeError:
            yield from (_one_record(part.slice(row, 1)) for row in range(len(part)))


def _one_record(row: pyarrow.RecordBatch) -> Record | BadRecord:
    try:
        return row.to_pylist(maps_as_pydicts="lossy")[0]
    except UnicodeDecodeError:
        return not_utf8()
