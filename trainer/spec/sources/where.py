"""The expression language of `where`. It is parsed into closures, and never given to Python to run.

`ast.parse` would refuse valid filters: those with backticks, line breaks, upper-case `AND`, a number such as
`007`, or a field named `class`, `from` or `2d`. Rewriting them first would take the same tokenizer.
"""

import contextlib
import datetime
import decimal
import functools
import operator
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from trainer.spec.sources.fields import MISSING, FieldPath, TypedText, as_number, look_up, typed_value

_PLAIN = (str, int, float, type(None))


class WhereError(ValueError):
    """The expression cannot be parsed, or does not apply to a record's values."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


def as_compared(value: Any) -> Any:
    """Convert a value from a table's own type to one that an expression can write as a literal."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, datetime.datetime):
        return TypedText.of(value.isoformat(), value)
    if isinstance(value, datetime.date | datetime.time | uuid.UUID):
        return str(value)
    if isinstance(value, list | tuple):
        is_plain = isinstance(next((item for item in value if item is not None), None), _PLAIN)
        return list(value if is_plain else map(as_compared, value))
    if isinstance(value, Mapping):
        return {as_compared(key): item for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value  # A transform may return NumPy values.


def is_true(value: Any) -> bool:
    value = typed_value(value)
    return bool(value) and not (isinstance(value, str) and value.strip().lower() in ("false", "0"))


def equal(left: Any, right: Any) -> bool:
    if isinstance(left, TypedText) or isinstance(right, TypedText):
        return left == right or equal(*_parsed_pair(left, right))
    if isinstance(left, str) == isinstance(right, str):
        return left == right
    text, other = (left, right) if isinstance(left, str) else (right, left)
    if isinstance(other, bool) and text.strip().lower() == str(other).lower():
        return True
    return isinstance(other, int | float) and as_number(text) == other


def ordered(order: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if isinstance(left, TypedText) or isinstance(right, TypedText):
        values = _parsed_pair(left, right)
        is_timestamp = [isinstance(value, datetime.datetime) for value in values]
        if all(is_timestamp):
            return order(*values)
        if not any(is_timestamp):  # A timestamp and a partial date, such as '2024-01', are ordered as text.
            left, right = values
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
        return isinstance(typed_value(item), str) and item in holder
    if isinstance(holder, list | Mapping):
        return any(equal(item, member) for member in holder)
    raise WhereError(f"cannot look for something in {holder!r:.40}")


def length(value: Any) -> int | None:
    if value is None or isinstance(value, str | list | Mapping):
        return None if value is None else len(value)
    raise WhereError(f"cannot take the length of {value!r:.40}")


def _parsed_pair(left: Any, right: Any) -> list[Any]:
    """Return both parsed values. Text beside a timestamp becomes one, and they share a missing time zone."""
    values = [typed_value(left), typed_value(right)]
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


MAX_LENGTH = 10_000
MAX_NESTING = 30

_Term = Callable[[Mapping[str, Any]], Any]

_TOKEN = re.compile(
    r"""(?P<number>-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w))
      | (?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
      | (?P<name>\w+|`[^`]+`)
      | (?P<sign>[=!<>]=|&&|\|\||\S)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_KEYWORDS = ("and", "or", "not", "in", "is", *_CONSTANTS)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMMON_TYPOS = {"=": "==", "&&": "and", "&": "and", "||": "or", "|": "or", "!": "not"}


@dataclass(frozen=True)
class Comparison:
    """One operand of `and`, `or` or `not`: a comparison, or a field that stands alone."""

    text: str
    test: Callable[[Mapping[str, Any]], bool]
    fields: tuple[FieldPath, ...]


@dataclass(frozen=True)
class Where:
    test: Callable[[Mapping[str, Any]], bool]
    fields: tuple[FieldPath, ...]
    optional: frozenset[FieldPath]  # the fields that are compared with null, and so may be absent
    comparisons: tuple[Comparison, ...]


@functools.cache
def parse_where(text: str) -> Where:
    if len(text) > MAX_LENGTH:
        raise WhereError(f"is longer than the limit of {MAX_LENGTH:,} characters", "Use a transform.")
    return _Parser(text).parse()


@dataclass(frozen=True)
class _Field:
    path: FieldPath

    def __call__(self, record: Mapping[str, Any]) -> Any:
        value = look_up(record, self.path)
        return None if value is MISSING else as_compared(value)


@dataclass(frozen=True)
class _Constant:
    value: Any

    def __call__(self, record: Mapping[str, Any]) -> Any:
        return self.value


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text))[::-1]
        self._fields: list[FieldPath] = []
        self._parts: list[Comparison] = []
        self._optional: set[FieldPath] = set()
        self._depth = 0

    def parse(self) -> Where:
        term = self._any_of()
        if self._tokens:
            self._refuse("'and', 'or' or a comparison")
        return Where(
            lambda record: is_true(term(record)),
            tuple(dict.fromkeys(self._fields)),
            frozenset(self._optional),
            tuple(self._parts),
        )

    def _any_of(self) -> _Term:
        return self._joined("or", any, lambda: self._joined("and", all, self._negation))

    def _joined(self, word: str, combine: Callable[[Any], bool], parse_part: Callable[[], _Term]) -> _Term:
        parts = [parse_part()]
        while self._take(word):
            parts.append(parse_part())
        if len(parts) == 1:
            return parts[0]
        return lambda record: combine(is_true(part(record)) for part in parts)

    def _negation(self) -> _Term:
        if not self._take("not"):
            return self._part()
        inner = self._nested(self._negation)
        return lambda record: not is_true(inner(record))

    def _part(self) -> _Term:
        start, fields_before, parts_before = self._column(), len(self._fields), len(self._parts)
        term = self._comparisons()
        text = self._text[start : self._column()].strip()
        fields = tuple(dict.fromkeys(self._fields[fields_before:]))
        if fields and len(self._parts) == parts_before:  # A group in parentheses has added its own parts.
            self._parts.append(Comparison(text, lambda record: is_true(term(record)), fields))
        return term

    def _comparisons(self) -> _Term:
        """Parse a chain of comparisons. `1 < x <= 5` means `1 < x and x <= 5`."""
        left, links = self._value(), []
        while compare := self._comparison():
            right = self._value()
            for field, other in ((left, right), (right, left)):
                if isinstance(field, _Field) and other == _Constant(None):
                    self._optional.add(field.path)
            links.append((compare, left, right))
            left = right
        if not links:
            return left
        return lambda record: all(compare(one(record), other(record)) for compare, one, other in links)

    def _comparison(self) -> Callable[[Any, Any], bool] | None:
        sign = self._take("==", "!=", "is", "in", "not", *_ORDERS)
        if sign == "!=" or (sign == "is" and self._take("not")):
            return lambda left, right: not equal(left, right)
        if sign in ("==", "is"):
            return equal
        if sign == "not":
            self._require("in")
            return lambda item, holder: not is_in(item, holder)
        if sign == "in":
            return is_in
        return functools.partial(ordered, _ORDERS[sign]) if sign else None

    def _value(self) -> _Term:
        if opening := self._take("(", "["):
            items, is_list = self._nested(
                lambda: self._items(")") if opening == "(" else self._as_value(lambda: self._items("]"))
            )
            if opening == "(" and not is_list:
                return items[0]
            return lambda record: [item(record) for item in items]
        if word := self._take(*_CONSTANTS):
            return _Constant(_CONSTANTS[word])
        if number := self._take_kind("number"):
            is_whole = number.lstrip("-").isdigit() and len(number) < 100
            return _Constant(int(number) if is_whole else float(number))
        if text := self._take_kind("text"):
            return _Constant(re.sub(r"\\(.)", lambda sign: _ESCAPES.get(sign[1], sign[1]), text[1:-1]))
        if self._peek().lower() in _KEYWORDS or not (name := self._take_kind("name")):
            self._refuse("a field or a value")
        if not self._take("("):
            return self._field(name)
        if name != "len":
            raise WhereError(f"has no function {name}()", "The only one is len(). A transform can do more.")
        measured = self._as_value(lambda: self._nested(self._any_of))
        self._require(")")
        return lambda record: length(measured(record))

    def _items(self, closing: str) -> tuple[list[_Term], bool]:
        items, has_comma = [], False
        while not self._take(closing):
            items.append(self._any_of())
            if not self._take(","):
                self._require(closing)
                break
            has_comma = True
        return items, has_comma or not items

    def _field(self, name: str) -> _Term:
        path: list[str | int] = [name.strip("`")]
        while sign := self._take(".", "["):
            if sign == ".":
                path.append((self._take_kind("name") or self._refuse("a field")).strip("`"))
                continue
            if re.fullmatch(r"-?[0-9]{1,9}", self._peek()):
                path.append(int(self._tokens.pop()[0]))
            else:
                path.append((self._take_kind("text") or self._refuse("a position or a quoted name"))[1:-1])
            self._require("]")
        if self._peek() == "(":
            raise WhereError(f"has no method {path[-1]}()", "Use `'part' in field`, or a transform.")
        self._fields.append(tuple(path))
        return _Field(tuple(path))

    def _as_value(self, parse: Callable[[], Any]) -> Any:
        """Parse the inside of `len(…)` or of a list, and record no `Comparison` for it."""
        count, parsed = len(self._parts), parse()
        del self._parts[count:]
        return parsed

    def _nested(self, parse: Callable[[], Any]) -> Any:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise WhereError(f"is nested deeper than the limit of {MAX_NESTING}", "Use a transform.")
        parsed = parse()
        self._depth -= 1
        return parsed

    def _column(self) -> int:
        return self._tokens[-1].start() if self._tokens else len(self._text)

    def _peek(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _take(self, *words: str) -> str | None:
        return self._tokens.pop()[0].lower() if self._peek().lower() in words else None

    def _take_kind(self, kind: str) -> str | None:
        return self._tokens.pop()[0] if self._tokens and self._tokens[-1].lastgroup == kind else None

    def _require(self, word: str) -> None:
        if not self._take(word):
            self._refuse(f"'{word}'")

    def _refuse(self, expected: str) -> NoReturn:
        token = self._peek()
        hint = "An example: lang == 'no' and meta.score >= 3. Put `backticks` around an unusual name."
        if not token:
            raise WhereError(f"ends where {expected} should follow", hint)
        column = self._column() + 1
        if token in "'\"`":
            raise WhereError(f"the quote at column {column} is never closed", hint)
        hint = f"Write {_COMMON_TYPOS[token]} there." if token in _COMMON_TYPOS else hint
        raise WhereError(f"expected {expected} at column {column}, not '{token:.30}'", hint)
