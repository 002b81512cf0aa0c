"""One file of a source, as it was when the run started."""

import os
from dataclasses import dataclass, field

from trainer.spec.sources.files import compression_of
from trainer.spec.text import codec_of, decode

HUB_SCHEME, HUB_PREFIX = "hf://", "hf://datasets/"  # of models, and of data sets

BUCKET_PREFIXES = ("gs://", "gcs://")


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    seekable: bool  # whether a reader can start at any byte and find the next line
    fingerprint: str = ""  # of both ends of a local file, or a bucket's checksum
    lists: list[str] = field(default_factory=list, compare=False)  # TFDS features that are sequences

    def is_unchanged(self, now: "DataFile") -> bool:
        # Checkpoint version 1 has no fingerprint of a file in a bucket.
        return now.size == self.size and self.fingerprint in ("", now.fingerprint)


def is_json_array(path: str, head: bytes) -> bool:
    is_named_so = ".json." in f"{os.path.basename(path).lower()}."
    return is_named_so and decode(head, "ignore").lstrip("\ufeff\0 \t\r\n").startswith("[")


def has_plain_lines(path: str, head: bytes) -> bool:
    """Whether a file that starts so ends its records with the one byte of a line feed."""
    # A cell of CSV may hold line feeds although its rows end otherwise, so there the first row decides.
    sample = head.partition(b"\n")[0] if path.lower().endswith((".csv", ".tsv")) else head
    only_carriage_returns = b"\r" in sample[:-1] and b"\n" not in sample
    return codec_of(head) == "utf-8" and not (only_carriage_returns or is_json_array(path, head))


def remote_file(url: str, size: int, fingerprint: str = "") -> DataFile:
    return DataFile(url, size, not compression_of(url), fingerprint)


@dataclass(frozen=True)
class Piece:
    """The records of `file` whose place, as a byte offset, is in [start, end)."""

    file: DataFile
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start
