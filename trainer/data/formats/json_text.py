"""Parse JSON: one line, or the items of a file that is one array, without holding all of it.

ijson reads arrays about four times as fast, but it is not used. It refuses `NaN` and very large numbers,
silently turns half of a surrogate pair into `?`, and loses the rest of a file at one bad byte.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import pydantic_core

from trainer.data.formats.reader import MAX_RECORD_BYTES, BadRecord, Record, too_large

_CHUNK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_ESCAPE = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<half>\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


def _without_half_pairs(text: str) -> str:
    """A tool that cuts UTF-16 in the middle of an emoji leaves a lone surrogate, which becomes U+FFFD."""
    return _ESCAPE.sub(lambda escape: r"\ufffd" if escape["half"] else escape[0], text)


def parse_json(text: str, *, is_legacy: bool = False) -> Record | BadRecord:
    hint = "JSON Lines holds one whole JSON object on each line."
    try:
        try:
            record = pydantic_core.from_json(text, cache_strings="keys")
        except ValueError:
            # This one is slower, but reads more and explains better.
            record = json.loads(text if is_legacy else _without_half_pairs(text))
    except json.JSONDecodeError as error:
        return BadRecord(f"invalid JSON at column {error.colno}: {error.msg}", hint)
    except (RecursionError, ValueError):
        return BadRecord("the JSON is nested too deeply, or holds a number that is too long")
    return record if isinstance(record, dict) else BadRecord("this line is not a JSON object", hint)


def array_items(stream: TextIO, *, is_legacy: bool) -> Iterator[Any]:
    text, at, decoder = "", 0, json.JSONDecoder()

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_RECORD_BYTES:
            raise ValueError(f"the next item is not valid JSON, or {too_large().problem}")
        more = stream.read(max(_CHUNK, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    def next_sign() -> str:
        nonlocal at
        while (space := _SPACE.match(text, at)) and (at := space.end()) == len(text) and read_more():
            pass
        return text[at : at + 1]

    expected = "["
    while next_sign() == expected:
        at, expected = at + 1, ","
        if next_sign() == "]":
            break
        while True:
            try:
                start, (item, at) = at, decoder.raw_decode(text, at)
                break
            except json.JSONDecodeError as error:
                if not read_more():
                    raise ValueError(f"the next item is not valid JSON: {error.msg}") from None
        has_surrogates = not is_legacy and _SURROGATE.search(text, start, at)
        yield json.loads(_without_half_pairs(text[start:at])) if has_surrogates else item
    is_closed = next_sign() == "]"
    at += 1
    if not is_closed or next_sign():
        raise ValueError("there is more after the array" if is_closed else "a comma or the last ] is missing")
