"""The items of a file that is one JSON array, without holding all of it."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from trainer.data.formats.reader import MAX_RECORD_BYTES, too_large

_CHUNK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")


def array_items(stream: TextIO) -> Iterator[Any]:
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
                item, at = decoder.raw_decode(text, at)
                break
            except json.JSONDecodeError as error:
                if not read_more():
                    raise ValueError(f"the next item is not valid JSON: {error.msg}") from None
        yield item
    is_closed = next_sign() == "]"
    at += 1
    if not is_closed or next_sign():
        raise ValueError("there is more after the array" if is_closed else "a comma or the last ] is missing")
