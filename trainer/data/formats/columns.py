"""What the readers of Parquet and Arrow share."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow

from trainer.data.formats.reader import BadRecord, Padded, Reader, Record, Wanted, not_utf8

ROWS_AT_A_TIME = 256


def choose_columns(reader: Reader, schema: pyarrow.Schema) -> list[str]:
    wanted = reader.wanted.fields
    chosen = [name for name in schema.names if wanted is None or name.partition(".")[0] in wanted]
    chosen = chosen or schema.names[:1]  # so that there are rows, which then lack the field
    reader.unread_fields = [name for name in schema.names if name not in chosen]
    return chosen


def records_of(batch: pyarrow.RecordBatch, wanted: Wanted) -> Iterator[Record | BadRecord]:
    rows = _rows_of(batch, wanted)
    return (_as_written(row, batch.schema) for row in rows) if wanted.makes_examples else rows


def _as_written(row: Record | BadRecord, schema: pyarrow.Schema) -> Record | BadRecord:
    if isinstance(row, BadRecord):
        return row
    try:
        return {field.name: _decoded(row[field.name], field.type) for field in schema}
    except (ValueError, RecursionError):
        return BadRecord("a column of the type JSON holds something else")


def _decoded(value: Any, kind: pyarrow.DataType) -> Any:
    """Parse the `Json` feature of `datasets`, and tell structs from the objects in that."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.StructType):
        return Padded({field.name: _decoded(value[field.name], field.type) for field in kind})
    if isinstance(value, list) and (inner := kind.value_type).num_fields + isinstance(
        inner, pyarrow.JsonType
    ):
        return [_decoded(each, inner) for each in value]
    return value


def _rows_of(batch: pyarrow.RecordBatch, wanted: Wanted) -> Iterator[Record | BadRecord]:
    if wanted.compared:
        batch = _with_floats_as_printed(batch, wanted.compared)
    # Asking for maps as dicts slows every column down.
    maps = "lossy" if any("map<" in str(kind) for kind in batch.schema.types) else None
    for start in range(0, len(batch), ROWS_AT_A_TIME):
        part = batch.slice(start, ROWS_AT_A_TIME)
        try:
            yield from part.to_pylist(maps_as_pydicts=maps)
        except UnicodeDecodeError:
            yield from (_one_record(part.slice(row, 1)) for row in range(len(part)))


def _with_floats_as_printed(batch: pyarrow.RecordBatch, names: frozenset[str]) -> pyarrow.RecordBatch:
    """A float32 of 0.7 widens to 0.699999988, which would fail `score >= 0.7`."""
    for index, field in enumerate(batch.schema):
        as_text = _replacing_float32(field.type, pyarrow.string())
        if field.name.partition(".")[0] in names and as_text != field.type:
            column = batch[index].cast(as_text).cast(_replacing_float32(field.type, pyarrow.float64()))
            batch = batch.set_column(index, field.name, column)
    return batch


def _replacing_float32(kind: pyarrow.DataType, other: pyarrow.DataType) -> pyarrow.DataType:
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_replacing_float32(field.type, other)) for field in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(_replacing_float32(kind.value_type, other)))
    return other if pyarrow.types.is_float32(kind) else kind


def _one_record(row: pyarrow.RecordBatch) -> Record | BadRecord:
    try:
        return row.to_pylist(maps_as_pydicts="lossy")[0]
    except UnicodeDecodeError:
        return not_utf8()
