"""The records inside ArrayRecord and TFRecord files: tf.train.Example, JSON or plain text."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from trainer.data.formats.json_text import parse_json
from trainer.data.formats.reader import MAX_RECORD_BYTES, BadRecord, Reader, Record, not_utf8, too_large

_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = {"bytes_list": _Field.TYPE_BYTES, "float_list": _Field.TYPE_FLOAT, "int64_list": _Field.TYPE_INT64}


@functools.cache
def _example_type() -> Any:
    """The same on the wire as tf.train.Example, whose own class comes only with TensorFlow."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    repeated, nested = {"label": _Field.LABEL_REPEATED}, {"type": _Field.TYPE_MESSAGE}
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (name, kind) in enumerate(_LISTS.items(), 1):
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, **repeated)
        feature.field.add(name=name, number=number, type_name=f".{name}", oneof_index=0, **nested)
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature", **nested)
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name=".Entry", **repeated, **nested)
    file.message_type.add(name="Example").field.add(
        name="features", number=1, type_name=".Features", **nested
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def write_example(name: str, value: str | Sequence[int]) -> bytes:
    example = _example_type()()
    feature = example.features.feature.add(key=name).value
    if isinstance(value, str):
        feature.bytes_list.value.append(value.encode())
    else:
        feature.int64_list.value.extend(value)
    return example.SerializeToString()


def parser_for(first: bytes, reader: Reader) -> Callable[[bytes], Record | BadRecord]:
    """A file's first record says what all are, so that a broken one is never trained on as plain text."""
    is_example = isinstance(_parse_example(first, ()), dict)
    is_json = first.startswith(b"{") and isinstance(parse_json(first.decode(errors="replace")), dict)
    wanted, lists = reader.wanted, {*reader.piece.file.lists, "tokens", "input_ids"}

    def parse(content: bytes) -> Record | BadRecord:
        if len(content) > MAX_RECORD_BYTES:
            return too_large()
        if is_example:
            return _parse_example(content, lists)
        try:
            text = content.decode()
        except UnicodeDecodeError:
            return not_utf8()
        return parse_json(text) if is_json else {wanted.text_fields[0]: text}

    return parse


def _parse_example(content: bytes, lists: Any) -> Record | BadRecord:
    try:
        entries = _example_type().FromString(content).features.feature
    except message.DecodeError:
        entries = None
    if not entries:
        return BadRecord("this is not a tf.train.Example, as the file's first record is")
    record: Record = {}
    for entry in entries:
        kind = entry.value.WhichOneof("kind")
        values = getattr(entry.value, kind).value[:] if kind else []
        if kind == "bytes_list":
            values = list(map(_text_or_bytes, values))
        elif kind == "float_list":
            values = [float(f"{value:.7g}") for value in values]  # so that a stored 0.7 is >= 0.7
        *parents, name = entry.key.split("/")  # TFDS flattens nested features so.
        holder = functools.reduce(lambda outer, key: outer.setdefault(key, {}), parents, record)
        holder[name] = values[0] if len(values) == 1 and entry.key not in lists else values
    return record


def _text_or_bytes(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value
