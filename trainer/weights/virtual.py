"""A tensor is a shape and a way to get any of its rows, so it can be computed from others as it is read."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

_BYTES_AT_ONCE = 64 << 20


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    # This takes a start and an end. In a stack of matrices, the row numbers run on across the matrices.
    rows: Callable[[int, int], np.ndarray]

    def whole(self) -> np.ndarray:
        return self.rows(0, self.shape[0])

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield a whole matrix in parts of a bounded size."""
        length, step = self.shape[0], rows_at_once(self.shape[-1])
        for first, end in itertools.pairwise([*range(0, length, step), length]):
            yield self.rows(first, end).astype(np.float32)

    def part(self, start: int, length: int) -> "Tensor":
        return Tensor((length, self.shape[-1]), lambda first, end: self.rows(start + first, start + end))

    def equals(self, other: "Tensor") -> bool:
        return self is other or (
            self.shape == other.shape and all(map(np.array_equal, self.blocks(), other.blocks()))
        )

    def grown(self, length: int) -> "Tensor":
        """Add rows that are the mean of the old ones. Only a host that needs one of them reads all."""
        old, width = self.shape

        @functools.cache
        def mean() -> np.ndarray:
            sums = [block.sum(0, np.float64) for block in self.blocks()]
            return (np.sum(sums, axis=0) / old).astype(np.float32)

        def rows(first: int, end: int) -> np.ndarray:
            if end <= old:
                return self.rows(first, end)
            new = np.broadcast_to(mean(), (end - max(first, old), width))
            return np.concatenate([self.rows(min(first, old), old).astype(np.float32), new])

        return Tensor((length, width), rows)


def rows_at_once(width: int) -> int:
    return max(_BYTES_AT_ONCE // (4 * max(width, 1)), 1)
