"""The base of the post-training encodings, which turn a record into examples with a loss mask."""

import abc
import contextlib
import functools
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import BadRecord, Record
from trainer.data.stream.batch import FIELDS
from trainer.data.stream.corpus import Example, ExampleMaker
from trainer.data.stream.encoding import Encoding, Fields, Segment, SegmentPart
from trainer.data.stream.packing import Row
from trainer.data.tokenization.chat import AnsweredIds, Chat
from trainer.data.tokenization.conversation import common_length
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.parts import StreamSpec
from trainer.tasks.encodings.columns import Columns, Exchange, Text
from trainer.tasks.encodings.messages import is_trained

EXAMPLE_FIELDS = (*FIELDS, "trained")  # `trained` says whether each target counts in the loss.
_SHORTEST_DISTINCTIVE_PROMPT = 8


class TokenSequence(NamedTuple):
    ids: NDArray[np.int32]
    is_answer: NDArray[np.bool_]

    @classmethod
    def of(cls, answered: AnsweredIds) -> "TokenSequence":
        is_answer = np.zeros(len(answered.ids), bool)
        for answer in answered.answers:
            is_answer[max(answer.start, 1) : answer.stop] = True  # Nothing predicts the first token.
        return cls(np.array(answered.ids, np.int32), is_answer)

    def cut(self, start: int, end: int) -> "TokenSequence":
        return TokenSequence(self.ids[start:end], self.is_answer[start:end])

    def fields(self, segment: int) -> NDArray[np.int32]:
        fields = {
            "inputs": self.ids,
            "targets": np.append(self.ids[1:], 0),
            "segments": np.full(len(self.ids), segment),
            "positions": np.arange(len(self.ids)),
            "trained": np.append(self.is_answer[1:], False),
        }
        return np.array([fields[name] for name in EXAMPLE_FIELDS], np.int32)


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenize plain text as transformers does, but add no start token to one that has it."""
    ids, leading = tokenizer.encode_with_special([text])[0].tolist(), [*tokenizer.leading_ids]
    return (ids if ids[: len(leading)] == leading else leading + ids) or [tokenizer.start_id]


def prompt_fields(ids: list[int], width: int) -> NDArray[np.int32]:
    """Pad on the left, so that all rows generate their next token at the same position."""
    return np.pad(TokenSequence.of(AnsweredIds(ids, [])).fields(1), ((0, 0), (width - len(ids), 0)))


class ExampleEncoding(Encoding):
    fields = EXAMPLE_FIELDS

    def __init__(self, spec: StreamSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self._chat, self._limit = Chat(tokenizer), spec.data.sequence_length

    @property
    def make_example(self) -> ExampleMaker:
        return self.encode

    def encode(self, record: Record, tally: Counter[str]) -> list[Example]:
        return self._examples(Columns(record), tally)

    def columns_read(self, record: Record) -> set[str]:
        with contextlib.suppress(BadRecord):
            self._read(columns := Columns(record))
            return columns.read
        return set()

    @abc.abstractmethod
    def _read(self, columns: Columns) -> object:
        """Take what the task needs of a record, without rendering it."""

    @abc.abstractmethod
    def _examples(self, columns: Columns, tally: Counter[str]) -> list[Example]:
        """Return the record's examples, and count in `tally` those that are left out or shortened."""

    def batch_fields(self, rows: list[Row]) -> Fields:
        length = self.spec.row_length
        stacked = np.zeros((len(self.fields), len(rows), length), np.int32)
        fields = dict(zip(self.fields, stacked, strict=True))
        for index, row in enumerate(rows):
            start, segments = 0, fields["segments"][index]
            for size, _, _, example in row:
                assert isinstance(example, Example)
                stacked[:, index, start : start + size] = example.fields
                segments[start : start + size] += segments[start - 1] if start else 0
                start += size
        return fields

    def describe(self, row: Fields, sources: list[int]) -> list[Segment]:
        segments: list[Segment] = []
        decode = self.tokenizer.text_with_special
        for number, source in enumerate(sources, 1):
            ids, trained = (row[name][row["segments"] == number].tolist() for name in ("inputs", "trained"))
            runs = itertools.groupby(zip(ids, [0, *trained], strict=False), lambda pair: pair[1])
            parts = [
                SegmentPart(text=decode([token for token, _ in run]), trained=bool(flag))
                for flag, run in runs
            ]
            segments.append({"source": source, "text": decode(ids), "parts": parts, "tokens": len(ids)})
        return segments

    def _tokenize(self, exchange: Exchange, answer: Text) -> list[AnsweredIds]:
        """Return one sequence, or more if the template cannot show all of the answers in one."""
        prompt = exchange.prompt
        if isinstance(prompt, list) and isinstance(answer, list):
            turns = [turn for turn, message in enumerate(answer, len(prompt)) if is_trained(message)]
            sequences = self._chat.answered(prompt + answer, turns, exchange.variables) if turns else []
            sequences = [sequence for sequence in sequences if sequence.answers]
            if not sequences:
                raise BadRecord("there is no answer of the assistant's to train on")
            return sequences
        # The prompt and the answer are tokenized together, because a token may span both.
        ids = prompt_ids(self.tokenizer, f"{prompt}{answer}")
        start = common_length(prompt_ids(self.tokenizer, str(prompt)), ids)
        ids = ids if start else [self.tokenizer.start_id, *ids]
        return [self._ended(ids, max(start, 1))]

    def _ended(self, ids: list[int], start: int) -> AnsweredIds:
        """Mark the ids from `start` on as the answer. Add the end token, unless a stop token ends it."""
        for end in range(len(ids), start, -1):
            if ids[end - 1] in self._stop_ids:
                return AnsweredIds(ids, [range(start, end)])
            if self.tokenizer.text_with_special(ids[end - 1 : end]).strip():
                break
        return AnsweredIds([*ids, self.tokenizer.end_id], [range(start, len(ids) + 1)])

    @functools.cached_property
    def _stop_ids(self) -> list[int]:
        return self._chat.stop_ids()


def identity_of(ids: list[int], prompt_length: int) -> str:
    return str(ids[:prompt_length] if prompt_length >= _SHORTEST_DISTINCTIVE_PROMPT else ids)
