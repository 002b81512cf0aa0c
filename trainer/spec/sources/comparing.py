"""How `where` sees a record's values, and compares them."""

import contextlib
import datetime
import decimal
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from trainer.spec.sources.fields import Spelled, as_number, meaning

_PLAIN = (str, int, float, type(None))


class WhereError(ValueError):
    """The expression cannot be parsed, or does not apply to a record's values."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


def as_compared(value: Any) -> Any:
    """In the types that an expression can spell, whichever type a table's writer chose."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, datetime.datetime):
        return Spelled.of(value.isoformat(), value)
    if isinstance(value, datetime.date | datetime.time | uuid.UUID):
        return str(value)
    if isinstance(value, list | tuple):
        is_plain = isinstance(next((item for item in value if item is not None), None), _PLAIN)
        return list(value if is_plain else map(as_compared, value))
    if isinstance(value, Mapping):
        return {as_compared(key): item for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's, from a transform


def is_true(value: Any) -> bool:
    value = meaning(value)
    return bool(value) and not (isinstance(value, str) and value.strip().lower() in ("false", "0"))


def equal(left: Any, right: Any) -> bool:
    if isinstance(left, Spelled) or isinstance(right, Spelled):
        return left == right or equal(*_meanings(left, right))
    if isinstance(left, str) == isinstance(right, str):
        return left == right
    text, other = (left, right) if isinstance(left, str) else (right, left)
    if isinstance(other, bool) and text.strip().lower() == str(other).lower():
        return True
    return isinstance(other, int | float) and as_number(text) == other


def ordered(order: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if isinstance(left, Spelled) or isinstance(right, Spelled):
        meant = _meanings(left, right)
        moments = [isinstance(value, datetime.datetime) for value in meant]
        if all(moments):
            return order(*meant)
        left, right = (left, right) if any(moments) else meant  # '2024-01' orders well as text.
    if left is None or right is None:
        return False
    numbers = as_number(left), as_number(right)
    if None not in numbers:
        return order(*numbers)
    if isinstance(left, str) and isinstance(right, str):
        return order(left, right)
    raise WhereError(f"cannot order {left!r:.40} and {right!r:.40}")


def is_in(item: Any, holder: Any) -> bool:
    if holder is None:
        return False
    if isinstance(holder, str):
        return isinstance(meaning(item), str) and item in holder
    if isinstance(holder, list | Mapping):
        return any(equal(item, member) for member in holder)
    raise WhereError(f"cannot look for something in {holder!r:.40}")


def length(value: Any) -> int | None:
    if value is None or isinstance(value, str | list | Mapping):
        return None if value is None else len(value)
    raise WhereError(f"cannot take the length of {value!r:.40}")


def _meanings(left: Any, right: Any) -> list[Any]:
    """Beside a timestamp, text is read as one. One that names no time zone has the other's."""
    values = [meaning(left), meaning(right)]
    if any(isinstance(value, datetime.datetime) for value in values):
        with contextlib.suppress(TypeError, ValueError):
            moments = [
                datetime.datetime.fromisoformat(value) if isinstance(value, str) else value
                for value in values
            ]
            if all(isinstance(moment, datetime.datetime) for moment in moments):
                zone = moments[0].tzinfo or moments[1].tzinfo
                return [moment if moment.tzinfo else moment.replace(tzinfo=zone) for moment in moments]
    return values
