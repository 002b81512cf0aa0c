"""Take a document from a record: text, the texts of several fields or of a list, or token ids."""

import itertools
import numbers
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    BadRecord,
    Reader,
    Record,
    is_unicode,
    not_utf8,
    too_large,
)
from trainer.spec.recipe.source import Source
from trainer.spec.sources.fields import (
    MISSING,
    FieldPath,
    field_names,
    look_up,
    no_such_field,
    parse_path,
    path_name,
)

_USUAL_FIELDS = ("text", "tokens", "input_ids")
_MASK = "attention_mask"
_IDS_AS_TEXT = re.compile(r"\[[\d\s,.]*\]")
_LISTS = (list, tuple, np.ndarray)


class TextField:
    def __init__(self, source: Source, vocab_size: int) -> None:
        self._names, self._vocab_size = source.text_fields, vocab_size
        self.paths = list(map(parse_path, _USUAL_FIELDS if self._names == ["text"] else self._names))
        self.is_joined = len(self._names) > 1

    @property
    def used(self) -> list[FieldPath]:
        return self.paths if self.is_joined else [*self.paths, (_MASK,)]

    def document(self, record: Record, reader: Reader) -> str | NDArray[np.int32]:
        if self.is_joined:
            return self._joined_fields(record, reader)
        name = self._names[0]
        path: FieldPath = (name,)
        value = record.get(name, MISSING)
        if value is MISSING:
            path, value = require(record, self.paths, name, reader, "text")
            if path != self.paths[0]:
                _check_usual_ids(path_name(path), value)
        if isinstance(value, _LISTS) and not _holds_text(value):
            return self._token_ids(_unmasked(value, record, path))
        return _checked(value if isinstance(value, str) else _text_of(name, value))

    def _joined_fields(self, record: Record, reader: Reader) -> str:
        """A field that a record lacks is null, as in `where`. `checks.py` refuses one that all lack."""
        values = {name: look_up(record, path) for name, path in zip(self._names, self.paths, strict=True)}
        present = {
            name: value for name, value in values.items() if value is not None and value is not MISSING
        }
        if not present:
            require(record, self.paths, self._names[0], reader, "text")
            raise BadRecord(f"{' and '.join(map(repr, self._names))} are null, not text")
        return _checked(_join(_text_of(name, value) for name, value in present.items()))

    def _token_ids(self, values: Any) -> NDArray[np.int32]:
        if len(values) > MAX_RECORD_BYTES // 4:
            raise too_large()
        if not len(values):
            return np.empty(0, np.int32)
        try:
            ids = np.asarray(values) if isinstance(values[0], int | np.integer) else None
        except ValueError:  # There are lists among them.
            ids = None
        if ids is None or ids.dtype.kind not in "iu":
            raise BadRecord(f"'{self._names[0]}' is {shown(values[:8])}, not text or a list of token ids")
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            raise BadRecord(
                f"the token id {ids.min() if ids.min() < 0 else ids.max()} is beyond the vocabulary "
                f"of {self._vocab_size:,}",
                "Name the tokenizer that made these ids.",
            )
        return ids.astype(np.int32)


def require(
    record: Record, paths: list[FieldPath], name: str, reader: Reader, key: str
) -> tuple[FieldPath, Any]:
    for path in paths:
        if (value := look_up(record, path)) is not MISSING:
            return path, value
    raise BadRecord(
        no_such_field(name, [*field_names(record), *reader.unread_fields]),
        f"Name the right one in the source, as `{key}: FIELD`. {reader.missing_field_hint()}".strip(),
    )


def shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.40}"


def _holds_text(values: Any) -> bool:
    first = next((value for value in values if value is not None), "")
    return isinstance(first, str | bytes)


def _check_usual_ids(name: str, value: Any) -> None:
    """Refuse `tokens` or `input_ids` that hold text, when they stand in for a missing `text` field."""
    if isinstance(value, str) and _IDS_AS_TEXT.fullmatch(value):
        raise BadRecord(
            f"'{name}' is the text {shown(value)}, not a list of token ids", "Save ids as Parquet or JSON."
        )
    if isinstance(value, _LISTS) and len(value) and _holds_text(value):
        raise BadRecord(
            f"there is no field 'text', and '{name}' is {shown(value)}, not a list of token ids",
            "Name the right field in the source, as `text: FIELD`.",
        )


def _unmasked(ids: Any, record: Record, path: FieldPath) -> Any:
    mask = look_up(record, (*path[:-1], _MASK))
    if mask is MISSING or mask is None:
        return ids
    mask = mask if isinstance(mask, _LISTS) else [mask]  # A tf.train.Example unwraps a list of one.
    if len(mask) != len(ids) or not all(isinstance(flag, numbers.Number | np.bool_) for flag in mask[:1]):
        raise BadRecord(f"'{_MASK}' is not a number for each of the {len(ids):,} token ids")
    return list(itertools.compress(ids, mask))


def _text_of(name: str, value: Any) -> str:
    if isinstance(value, _LISTS) and all(isinstance(part, str | bytes | None) for part in value):
        return _join(_text_of(name, part) for part in value if part is not None)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and "0" in value:
        hint = "If pandas wrote this file, give to_json orient='records'."
        raise BadRecord(f"'{name}' is {shown(value)}, a whole column and not one record's text", hint)
    raise BadRecord(f"'{name}' is {shown(value)}, not text")


def _join(parts: Iterable[str]) -> str:
    return "\n".join(filter(None, parts))


def _checked(text: str) -> str:
    if len(text) > MAX_RECORD_BYTES:
        raise too_large()
    if not is_unicode(text):
        raise not_utf8()
    return text
