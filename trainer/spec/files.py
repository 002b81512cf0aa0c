"""Which data files a `files:` source means, and how each is read."""

import glob
import os
from typing import Literal

from trainer.spec.errors import RequestError

Format = Literal["jsonl", "parquet", "text"]

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}


def is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")


def format_of(path: str) -> Format:
    found = _FORMATS.get(os.path.splitext(path.lower().removesuffix(".gz"))[1])
    if found is None or (found == "parquet" and is_gzip(path)):
        raise RequestError(
            f"{path}: cannot tell from the name how to read this file.",
            hint=f"Narrow the glob, or use one of {', '.join(_FORMATS)}. Text and JSON Lines may add .gz.",
        )
    return found


def match_files(pattern: str) -> list[str]:
    """The files on this machine that match. A folder stands for every file below it."""
    matches = glob.glob(pattern, recursive=True)
    if len(matches) == 1 and os.path.isdir(matches[0]):
        matches = glob.glob(os.path.join(glob.escape(matches[0]), "**"), recursive=True)
    return sorted({path for path in matches if os.path.isfile(path)})
