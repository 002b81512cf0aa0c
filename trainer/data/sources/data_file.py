"""One file of a source, as it was when the run started."""

from dataclasses import dataclass, field

from trainer.spec.sources.files import compression_of

HUB_SCHEME, HUB_PREFIX = "hf://", "hf://datasets/"  # for models, and for data sets

BUCKET_PREFIXES = ("gs://", "gcs://")


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    seekable: bool  # whether a reader can start at any byte and find the next line
    fingerprint: str = ""  # a hash of both ends of a local file, or a bucket's checksum
    lists: list[str] = field(default_factory=list, compare=False)  # TFDS features that are sequences

    def is_unchanged(self, now: "DataFile") -> bool:
        # Some stores list a file without a checksum.
        return now.size == self.size and self.fingerprint in ("", now.fingerprint)


def remote_file(url: str, size: int, fingerprint: str = "") -> DataFile:
    return DataFile(url, size, not compression_of(url), fingerprint)


@dataclass(frozen=True)
class Piece:
    """A part of a file: the records whose position, as a byte offset, is in [start, end)."""

    file: DataFile
    start: int
    end: int

    @classmethod
    def whole(cls, file: DataFile) -> "Piece":
        return cls(file, 0, file.size)

    @property
    def size(self) -> int:
        return self.end - self.start
