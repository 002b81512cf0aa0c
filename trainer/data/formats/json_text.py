"""Parse JSON: one line, or the items of a file that is one array, without holding all of it.

msgspec parses the lines. It refuses `NaN` and half of a surrogate pair, which real corpora hold, so such a
line goes to the standard library. So do arrays: ijson, the fast library that can stream one, refuses `NaN`
and integers over 64 bits, turns half of a pair into `?`, and loses the rest of a file at one bad byte.
"""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from trainer.data.formats.reader import MAX_RECORD_BYTES, BadRecord, Record, is_unicode, too_large

_CHUNK = 1 << 18
_decode_quickly, _decode_prefix = msgspec.json.Decoder().decode, json.JSONDecoder().raw_decode


def _loads(text: str) -> Any:
    try:
        return _decode_quickly(text)
    except ValueError:
        value = json.loads(text)  # This one is slower, but it reads more and explains better.
    if not _has_surrogate_escapes(text):
        return value
    # A program that cuts UTF-16 in the middle of an emoji leaves a lone surrogate, which becomes U+FFFD.
    # A surrogate that `text` holds unescaped stands for an undecodable byte, and stays.
    encoded = json.dumps(value, ensure_ascii=False)
    for character in set(encoded) - set(text):
        if not is_unicode(character):
            encoded = encoded.replace(character, "\N{REPLACEMENT CHARACTER}")
    return json.loads(encoded)


def _has_surrogate_escapes(text: str) -> bool:
    return "\\" in text and ("\\ud" in text or "\\uD" in text)


def parse_json(text: str) -> Record | BadRecord:
    hint = "JSON Lines holds one whole JSON object on each line."
    try:
        record = _loads(text)
    except json.JSONDecodeError as error:
        return BadRecord(f"invalid JSON at column {error.colno}: {error.msg}", hint)
    except (RecursionError, ValueError):
        return BadRecord("the JSON is nested too deeply, or holds a number that is too long")
    return record if isinstance(record, dict) else BadRecord("this line is not a JSON object", hint)


def array_items(stream: TextIO) -> Iterator[Any]:
    text, at = "", 0

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_RECORD_BYTES:
            raise ValueError(f"the next item is not valid JSON, or {too_large().problem}")
        more = stream.read(max(_CHUNK, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    def peek() -> str:
        nonlocal at
        while (at < len(text) or read_more()) and text[at].isspace():
            at += 1
        return text[at : at + 1]

    expected = "["
    while peek() == expected:
        at, expected = at + 1, ","
        if peek() == "]":
            break
        while True:
            try:
                start = at
                item, at = _decode_prefix(text, at)
                break
            except json.JSONDecodeError as error:
                if not read_more():
                    raise ValueError(f"the next item is not valid JSON: {error.msg}") from None
        encoded = text[start:at]
        yield _loads(encoded) if _has_surrogate_escapes(encoded) else item
    is_closed = peek() == "]"
    at += 1
    if not is_closed or peek():
        raise ValueError("there is more after the array" if is_closed else "a comma or the last ] is missing")
