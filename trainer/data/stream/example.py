"""What post-training packs, in place of a document's tokens."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import Record


@dataclass(frozen=True)
class Example:
    """It is packed whole."""

    fields: NDArray[np.int32]  # [its encoding's fields, tokens]. Its own segments count from 1.
    identity: str  # Equal ones fall on the same side of the held-out split.
    record: Record | None = None  # for a reward function

    def __len__(self) -> int:
        """Like a segment's, one more than the room that it takes."""
        return self.fields.shape[1] + 1


# It takes a record and its source's tally, in which it counts what it leaves out.
ExampleMaker = Callable[[Record, Counter[str]], list[Example]]
