"""Decompress gzip and zstd, of any number of members or frames."""

import io
import sys
from typing import Any, cast

from isal import isal_zlib

from trainer.spec.sources.files import Compression

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE: tuple[Any, ...] = (EOFError, isal_zlib.error, zstd.ZstdError)
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` makes
_GZIP_FORMAT = 31  # zlib's `wbits`
_INPUT_BYTES, _OUTPUT_BYTES = 16 << 10, 64 << 10


def decompress(stream: io.BufferedReader, compression: Compression) -> io.BufferedReader:
    if compression == "gzip":
        return io.BufferedReader(_Gunzip(stream), _OUTPUT_BYTES)
    return cast(io.BufferedReader, zstd.ZstdFile(stream, options=_ANY_WINDOW))


class _Gunzip(io.RawIOBase):
    """ISA-L inflates faster than zlib, but its `igzip` file object is not used.

    That one drops the last records of a cut-off file, and fetches 512 KiB just to read a file's head.
    """

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._member = stream, isal_zlib.decompressobj(_GZIP_FORMAT)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._member.eof:
                rest = self._member.unused_data.lstrip(b"\0")  # A tape's blocks are padded so.
                while not rest and (more := self._stream.read(_INPUT_BYTES)):
                    rest = more.lstrip(b"\0")
                if not rest:
                    return 0
                self._member = isal_zlib.decompressobj(_GZIP_FORMAT)
            else:
                rest = self._member.unconsumed_tail or self._stream.read(_INPUT_BYTES)
            if plain := self._member.decompress(rest, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)
            if not rest and not self._member.eof:
                raise EOFError("Compressed file ended before the end-of-stream marker was reached")
