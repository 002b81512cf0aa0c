"""Documents, cut into segments of up to a row. Every token is a target."""

from typing import Any

import numpy as np

from trainer.data.stream.batch import FIELDS
from trainer.data.stream.encoding import Encoding, Fields
from trainer.data.stream.packing import Row


class TextEncoding(Encoding):
    fields = FIELDS

    def batch_fields(self, rows: list[Row]) -> Fields:
        length = self.spec.row_length
        flat, counting = (
            np.zeros((len(self.fields), len(rows) * length), np.int32),
            np.arange(length, dtype=np.int32),
        )
        inputs, targets, segments, positions = flat
        for index, row in enumerate(rows):
            start = index * length
            for number, (size, _, _, ids) in enumerate(row, 1):
                assert isinstance(ids, np.ndarray)
                span, start = slice(start, start + size), start + size
                inputs[span], targets[span], segments[span], positions[span] = (
                    ids[:-1],
                    ids[1:],
                    number,
                    counting[:size],
                )
        return dict(zip(self.fields, flat.reshape(len(self.fields), len(rows), length), strict=True))

    def describe(self, row: Fields, sources: list[int]) -> list[dict[str, Any]]:
        segments = []
        for number, source in enumerate(sources, 1):
            ids = row["targets"][row["segments"] == number].tolist()
            text = self.tokenizer.text_of(ids[:-1] if ids[-1] == self.tokenizer.end_id else ids)
            segments.append({"source": source, "text": text, "tokens": len(ids)})
        return segments


ENCODING = TextEncoding
