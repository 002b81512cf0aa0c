"""Encode documents, which are cut into segments of up to a row. Every token is a target."""

import numpy as np
from numpy.typing import NDArray

from trainer.data.stream.batch import FIELDS
from trainer.data.stream.encoding import Encoding, Fields, Segment
from trainer.data.stream.packing import Row


class TextEncoding(Encoding):
    fields = FIELDS

    def batch_fields(self, rows: list[Row]) -> Fields:
        length = self.spec.row_length
        padding, counting = np.zeros(length + 1, np.int32).data, np.arange(length, dtype=np.int32).data
        pieces, numbers = [], []
        for row in rows:  # A row's padding is one more piece, with the number 0.
            free = length
            for size, _, _, ids in row:
                assert isinstance(ids, np.ndarray)
                pieces.append(ids.data)
                free -= size
            pieces.append(padding[: free + 1])
            numbers += [*range(1, len(row) + 1), 0]
        sizes = [len(piece) - 1 for piece in pieces]
        flat = (
            _joined([piece[:-1] for piece in pieces]),
            _joined([piece[1:] for piece in pieces]),
            np.array(numbers, np.int32).repeat(sizes),
            _joined([(counting if n else padding)[:size] for n, size in zip(numbers, sizes, strict=True)]),
        )
        return {name: ids.reshape(len(rows), length) for name, ids in zip(self.fields, flat, strict=True)}

    def describe(self, row: Fields, sources: list[int]) -> list[Segment]:
        segments: list[Segment] = []
        for number, source in enumerate(sources, 1):
            ids = row["targets"][row["segments"] == number].tolist()
            text = self.tokenizer.text_of(ids[:-1] if ids[-1] == self.tokenizer.end_id else ids)
            segments.append({"source": source, "text": text, "tokens": len(ids)})
        return segments


def _joined(pieces: list[memoryview]) -> NDArray[np.int32]:
    """Join the pieces as bytes. They are so short that NumPy would spend more on calls than on copying."""
    return np.frombuffer(bytearray().join(pieces), np.int32)


ENCODING = TextEncoding
