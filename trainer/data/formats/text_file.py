"""Open a file of text, JSON or CSV, and tell how its lines and characters are written."""

import contextlib
import io

from trainer.data.formats.reader import DAMAGE, Reader
from trainer.data.sources.text_shape import HEAD_BYTES, TextShape, settles_shape, shape_of
from trainer.spec.errors import RequestError
from trainer.spec.text import BYTE_ORDER_MARK


def read_shape(reader: Reader, stream: io.BufferedReader, *, reads_whole_head: bool = False) -> TextShape:
    """Leave `stream` at its start. Damage ends the head, and the reader then meets it again."""
    head, plain = b"", reader.decompressed(stream)
    with contextlib.suppress(*DAMAGE):
        while len(head) < HEAD_BYTES and (more := plain.read1(HEAD_BYTES - len(head))):
            head += more
            if not reads_whole_head and settles_shape(head):
                break
    stream.seek(0)
    encoding = reader.options.source.encoding
    shape = shape_of(reader.path, head, encoding)
    # Zero bytes are valid UTF-8, so the decoder would let a run train on such a file.
    start = head[:64].decode(shape.codec, "ignore")
    if not encoding and start.count("\0") > max(len(start) // 4, 1):
        raise RequestError(
            f"{reader.path} is not UTF-8 text: it is full of zero bytes.",
            hint="If it is text, name its `encoding` in the source, such as utf-16-le or utf-32.",
        )
    return shape


def decoded(plain: io.BufferedReader, shape: TextShape) -> io.TextIOWrapper:
    """Bytes that are not text spoil only their own record, if the codec allows that."""
    errors = "strict" if shape.codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(plain, shape.codec, errors, shape.newline)


def line_text(line: bytes | str, errors: str = "strict") -> str:
    """Any line may start with a byte order mark, since `cat` keeps that of each file that it joins."""
    text = line.decode("utf-8", errors) if isinstance(line, bytes) else line
    return text.removeprefix(BYTE_ORDER_MARK)
