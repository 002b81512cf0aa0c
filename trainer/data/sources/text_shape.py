"""Infer a text file's encoding, line ending and layout from its head, whether it is compressed or not."""

import re
from dataclasses import dataclass

from trainer.spec.sources.files import find_format
from trainer.spec.text import codec_of, decode

HEAD_BYTES = 64 << 10
_LEADING_SPACE = " \t\r\n"


@dataclass(frozen=True)
class TextShape:
    head: str  # the decoded start of the file
    codec: str
    newline: str | None  # as `open` takes it: a line feed, or None if a carriage return ends a line too
    is_array: bool  # whether the file is one JSON array

    @property
    def is_utf8(self) -> bool:
        return self.codec in ("utf-8", "utf-8-sig")

    @property
    def has_plain_lines(self) -> bool:
        """Whether the file is UTF-8 with one record on each line, and its lines end with a line feed."""
        return self.is_utf8 and self.newline == "\n" and not self.is_array


def shape_of(path: str, head: bytes, encoding: str | None = None) -> TextShape:
    codec, file_format = codec_of(head, encoding), find_format(path)
    text = head[:HEAD_BYTES].decode(codec, "ignore")
    # A cell of CSV may hold line feeds although its rows end otherwise, so there the first row decides.
    sample = text.partition("\n")[0] if file_format == "csv" else text
    has_only_carriage_returns = "\r" in sample[:-1] and "\n" not in sample
    is_array = file_format == "jsonl" and _is_array(path, text.lstrip(_LEADING_SPACE))
    return TextShape(text, codec, None if has_only_carriage_returns else "\n", is_array)


def settles_shape(head: bytes) -> bool:
    """Return whether this head is long enough to decide the shape of a file of lines."""
    start = decode(head, "ignore").lstrip(_LEADING_SPACE)
    return "\n" in start and not start.startswith("[") and b"\0" not in head


def _is_array(path: str, text: str) -> bool:
    if ".json." in f"{path.rpartition('/')[2].lower()}.":
        return text.startswith("[")
    first, _, rest = text.partition("\n")
    is_one_of_many_lines = (
        first.rstrip().endswith("]") and first.count("[") == first.count("]") and rest.strip()
    )
    return bool(re.match(r"\[\s*\{", text)) and not is_one_of_many_lines
