"""Name a field of a record, as `text`, `where` and `keep_probability` do, and read its value."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.spec.errors import first_few

FieldPath = tuple[str | int, ...]
MISSING: Any = object()

_MAX_FIELDS_LISTED = 30
_DEEPEST_FIELD_LISTED = 3


class TypedText(str):
    """Text with a parsed `value`, such as null for a blank CSV cell, 3.5 for `3,5`, or a datetime."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> "TypedText":
        typed = cls(text)
        typed.value = value
        return typed


def typed_value(value: Any) -> Any:
    return value.value if isinstance(value, TypedText) else value


def parse_path(name: str) -> FieldPath:
    """`meta.tags[0]` is ("meta", "tags", 0)."""
    parts = re.findall(r"\[(-?\d{1,9})\]|([^.\[]+)", name)
    return tuple(key or int(index) for index, key in parts) or (name,)


def path_name(path: FieldPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def look_up(record: Mapping[str, Any], path: FieldPath) -> Any:
    """Return the value at `path`, or `MISSING`. A path that leads through a null gives null."""
    if path[0] not in record:
        return record.get(path_name(path), MISSING)  # A flat table may have dots in its headings.
    value: Any = record
    for part in path:
        if value is None:
            break
        if isinstance(part, int) and isinstance(value, list):
            value = value[part] if -len(value) <= part < len(value) else None
        elif isinstance(value, Mapping) and part in value:
            value = value[part]
        else:
            return MISSING
    return value


def as_number(value: Any) -> float | None:
    """Text that spells a number counts as one, since every CSV cell is text."""
    if isinstance(value, int | float):
        return value
    try:
        return float(typed_value(value))
    except (TypeError, ValueError):
        return None


def field_names(record: Mapping[str, Any], prefix: str = "", depth: int = 1) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, Mapping) and value and depth < _DEEPEST_FIELD_LISTED:
            yield from field_names(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}"


def no_such_field(name: str, fields: list[str]) -> str:
    return f"there is no field '{name}'; {fields_found([f'{field:.60}' for field in fields])}"


def fields_found(names: Sequence[str]) -> str:
    if not names:
        return "the record has no fields"
    return f"the {'fields are' if len(names) > 1 else 'only field is'} {first_few(names, _MAX_FIELDS_LISTED)}"
