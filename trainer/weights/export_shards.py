"""Write tensors, one at a time, into the safetensors files of an export.

This module writes the header itself, because the safetensors library needs all of a file's tensors in memory.
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.spec.errors import FinalError, RequestError
from trainer.spec.sources.files import WEIGHTS
from trainer.weights.export_folder import ExportFolder

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[Collection[str]], Iterator[np.ndarray]]  # It yields the named tensors, in `Shapes` order.
OnProgress = Callable[[int, int], None]

_TYPE_NAMES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_VALUES_AT_ONCE = 1 << 17


class Shards:
    def __init__(self, shapes: Shapes, dtype: str, max_bytes: float = math.inf, name: str = WEIGHTS) -> None:
        """`name` is the file's name if there is only one shard."""
        self._shapes, self._dtype = shapes, dtype
        self._sizes = {key: jnp.dtype(dtype).itemsize * math.prod(shape) for key, shape in shapes.items()}
        self.total_bytes = sum(self._sizes.values())
        groups = _groups(self._sizes, max_bytes)
        names = [f"model-{n:05}-of-{len(groups):05}.safetensors" for n in range(1, len(groups) + 1)]
        self.files = dict(zip(names if len(groups) > 1 else [name], groups, strict=True))

    def write(
        self, out: str, plan: dict[str, Any], read: Read, small: Mapping[str, bytes], on_progress: OnProgress
    ) -> dict[str, Any]:
        """Write the shards that `out` still lacks, and then the `small` files."""
        headers = {file: self._header(names) for file, names in self.files.items()}
        file_sizes = {file: len(headers[file]) + self._size_of(names) for file, names in self.files.items()}
        with ExportFolder(out, plan, file_sizes, small) as folder:
            pending = {file: names for file, names in self.files.items() if file not in folder.finished}
            missing = set(itertools.chain(*pending.values()))
            done = kept = self.total_bytes - self._size_of(missing)
            values = read(missing)
            try:
                for file, names in pending.items():
                    with folder.writing(file) as write:
                        write(headers[file])
                        for name in names:
                            for block in _blocks(name, next(values), self._dtype):
                                write(block)
                                on_progress(done := done + len(block), self.total_bytes)
                next(values, None)  # This verifies the last checksum.
            except (FinalError, _TooLarge):  # A retry could not finish this export.
                folder.discard()
                raise
            folder.finish()
        return {"dtype": self._dtype, "bytes": self.total_bytes, "kept_bytes": kept}

    def _size_of(self, names: Collection[str]) -> int:
        return sum(map(self._sizes.__getitem__, names))

    def _header(self, names: list[str]) -> bytes:
        spans = itertools.pairwise(itertools.accumulate((self._sizes[name] for name in names), initial=0))
        entries = {
            name: {"dtype": _TYPE_NAMES[self._dtype], "shape": self._shapes[name], "data_offsets": span}
            for name, span in zip(names, spans, strict=True)
        }
        text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


class _TooLarge(RequestError):
    pass


def _blocks(name: str, tensor: np.ndarray, dtype: str) -> Iterator[bytes]:
    """Give a few rows at a time, so that transposing and narrowing make no second copy."""
    rows = max(_VALUES_AT_ONCE // max(math.prod(tensor.shape[1:]), 1), 1)
    for first in range(0, len(tensor) if tensor.size else 0, rows):
        block = tensor[first : first + rows]
        if dtype == "float16" and np.abs(block).max() > np.finfo(np.float16).max:
            raise _TooLarge(f"{name} has values too large for float16.", hint="Use --dtype bfloat16.")
        yield np.ascontiguousarray(block, jnp.dtype(dtype)).tobytes()


def _groups(sizes: Mapping[str, int], max_bytes: float) -> list[list[str]]:
    groups: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not groups or filled + size > max_bytes:
            groups, filled = [*groups, []], 0
        groups[-1].append(name)
        filled += size
    return groups
