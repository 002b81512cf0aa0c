"""Write records in each format, with the format's own library wherever that comes without TensorFlow."""

import csv
import gzip
import io
import json
import struct
import tempfile
from pathlib import Path

import google_crc32c
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter

SUFFIXES = (
    *(".json", ".jsonl", ".jsonl.gz", ".jsonl.zst", ".csv", ".csv.gz", ".parquet", ".arrow", ".feather"),
    *(".array_record", ".tfrecord", ".tfrecord.gz"),
)


def encoded(name, records, group=7):
    """The content of a file of that name. A record is a dict, or a text."""
    records = [record if isinstance(record, dict) else {"text": record} for record in records]
    stem, _, suffix = name.replace(".json.gz", ".jsonl.gz").rpartition(".")  # C4 names its JSON Lines so.
    if suffix == "gz":
        return gzip.compress(encoded(stem, records), mtime=0)
    if suffix == "zst":
        return pyarrow.compress(encoded(stem, records), "zstd", asbytes=True)
    if suffix in ("parquet", "arrow", "feather"):
        return _table(suffix, records, group)
    if suffix == "array_record":
        return array_record(map(example, records))
    if suffix == "tfrecord":
        return tfrecord(map(example, records))
    if suffix == "json":
        return json.dumps(records, indent=1, ensure_ascii=False).encode()
    if suffix == "csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, list(_flat(records[0], ".")) if records else [], lineterminator="\n")
        writer.writeheader()
        writer.writerows(_flat(record, ".") for record in records)
        return text.getvalue().encode()
    lines = (one["text"] if suffix == "txt" else json.dumps(one, ensure_ascii=False) for one in records)
    return "".join(line + "\n" for line in lines).encode()


def _table(suffix, records, group):
    table, buffer = pyarrow.Table.from_pylist(records or [{"text": ""}])[: len(records)], io.BytesIO()
    if suffix == "parquet":
        pyarrow.parquet.write_table(table, buffer, row_group_size=group)
    else:
        with (pyarrow.ipc.new_stream if suffix == "arrow" else pyarrow.ipc.new_file)(
            buffer, table.schema
        ) as writer:
            writer.write_table(table, max_chunksize=group)
    return buffer.getvalue()


def _flat(record, separator):
    flat = {}
    for key, value in record.items():
        inner = _flat(value, separator) if isinstance(value, dict) else {None: value}
        flat |= {key if name is None else f"{key}{separator}{name}": item for name, item in inner.items()}
    return flat


def array_record(contents):
    with tempfile.TemporaryDirectory() as folder:
        writer = ArrayRecordWriter(f"{folder}/shard", "group_size:4")
        for content in contents:
            writer.write(content)
        writer.close()
        return Path(folder, "shard").read_bytes()


def tfrecord(contents):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)

    return b"".join(checked(struct.pack("<Q", len(content))) + checked(content) for content in contents)


def example(record):
    """A tf.train.Example, spelled out byte by byte so that it owes nothing to the reader's own schema."""

    def varint(number):
        number %= 2**64
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, content):
        return bytes([number << 3 | 2]) + varint(len(content)) + content

    def feature(values):
        if values and isinstance(values[0], str):
            return field(1, b"".join(field(1, value.encode()) for value in values))
        if values and isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        return field(3, field(1, b"".join(map(varint, values))))

    entries = (
        field(1, field(1, key.encode()) + field(2, feature(value if isinstance(value, list) else [value])))
        for key, value in _flat(record, "/").items()
    )
    return field(1, b"".join(entries))


def tfds_files(file_format, splits, folder="demo/en/1.2.0", shards=3):
    """By path. The records have `text`, `meta.lang` and a sequence of `tags`."""
    text, write = {"text": {}}, array_record if file_format == "array_record" else tfrecord
    members = {
        "text": text,
        "meta": {"featuresDict": {"features": {"lang": text}}},
        "tags": {"sequence": {"feature": text, "length": "-1"}},
    }
    parts = {name: [records[number::shards] for number in range(shards)] for name, records in splits.items()}
    described = [
        {"name": name, "shardLengths": [str(len(part)) for part in own]} for name, own in parts.items()
    ]
    files = {
        "dataset_info.json": json.dumps(
            {"name": "demo", "fileFormat": file_format, "splits": described}
        ).encode(),
        "features.json": json.dumps({"featuresDict": {"features": members}}).encode(),
        "label.labels.txt": b"a\nb\n",
    }
    for name, own in parts.items():
        for number, part in enumerate(own):
            files[f"demo-{name}.{file_format}-{number:05}-of-{shards:05}"] = write(map(example, part))
    return {f"{folder}/{name}": content for name, content in files.items()}
