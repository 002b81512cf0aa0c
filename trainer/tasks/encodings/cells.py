"""Read one value of a record as text, a flag or an object, however its file's format had to store it."""

import ast
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.data.formats.reader import BadRecord, TableStruct, is_unicode, not_utf8
from trainer.spec.sources.fields import typed_value

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


@functools.lru_cache(4096, typed=True)
def fold_key(key: Any) -> str:
    """Normalize a key, so that `System Prompt` names the same thing as `system_prompt`."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def is_given(value: Any) -> bool:
    return typed_value(value) is not None


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if not isinstance(value, str):
        raise BadRecord(f"'{name}' is {value!r:.40}, not text")
    if not is_unicode(value):
        raise not_utf8()
    return str(value)


def as_flag(value: Any, name: str) -> bool:
    if (flag := _FLAGS.get(str(typed_value(value)).strip().lower())) is None:
        raise BadRecord(f"'{name}' is {value!r:.40}, and may only be 0, 1, true or false")
    return flag


def parsed(value: Any) -> Any:
    """Read a list or an object that is stored as text. Any other value stays as it is.

    pandas and `datasets` write such a cell of a CSV file as Python prints it, with no commas in an array.
    """
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(re.sub(r"([}\]])\n *([{\[])", r"\1, \2", value.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value


def as_list(value: Any, name: str, of: str) -> list[Any]:
    """Parse a list. A single object counts as a list of one."""
    items = parsed(value)
    if not isinstance(items, list | Mapping):
        raise BadRecord(f"'{name}' is {value!r:.40}, not a list of {of}", "Write it as valid JSON.")
    return list(map(parsed, items)) if isinstance(items, list) else [items]


def without_padding(value: Any, *, is_padded: bool = False) -> Any:
    """Drop the nulls that a table adds for keys of other rows. Keep those that were written as JSON."""
    if isinstance(value, list):
        return [without_padding(item, is_padded=is_padded) for item in value]
    if not isinstance(value, Mapping):
        return value
    drops_nulls = is_padded or isinstance(value, TableStruct)
    kept = [key for key in value if value[key] is not None or not drops_nulls]
    return {key: without_padding(value[key], is_padded=is_padded) for key in kept}
