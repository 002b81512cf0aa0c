"""The interface between the data stream and a task. `trainer/tasks/encodings` has the implementations."""

import abc
from typing import ClassVar, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import Record
from trainer.data.stream.corpus import ExampleMaker
from trainer.data.stream.packing import Row
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.parts import StreamSpec

Fields = dict[str, NDArray[np.int32]]


class SegmentPart(TypedDict):
    text: str
    """The part's text."""
    trained: bool
    """Whether its tokens count in the loss."""


class Segment(TypedDict):
    source: int
    """The index of its source in `data.sources`, from 0."""
    text: str
    """The decoded text, without a document's end token. In post-training, special tokens are spelled out."""
    tokens: int
    """The number of tokens, including a document's end token."""
    parts: NotRequired[list[SegmentPart]]
    """The text, split into what is trained on and what is not. Only in post-training."""
    side: NotRequired[str]
    """`chosen` or `rejected`. Only in a preference pair."""


class Encoding(abc.ABC):
    fields: ClassVar[tuple[str, ...]]  # the arrays in a batch, each [rows, time]

    def __init__(self, spec: StreamSpec, tokenizer: Tokenizer) -> None:
        self.spec, self.tokenizer = spec, tokenizer

    @property
    def make_example(self) -> ExampleMaker | None:
        """Return None if a record's text is a document, which may be cut at any token."""
        return None

    def columns_read(self, record: Record) -> set[str]:
        """Return the columns that an example is made from. A bad record or a document has none."""
        return set()

    @abc.abstractmethod
    def batch_fields(self, rows: list[Row]) -> Fields: ...

    @abc.abstractmethod
    def describe(self, row: Fields, sources: list[int]) -> list[Segment]:
        """List a row's segments for `data preview`. `sources` has the source of each item in the row."""
