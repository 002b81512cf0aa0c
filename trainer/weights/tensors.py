"""Find each tensor in a model's safetensors files. The safetensors library reads only local files."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from trainer.data.sources.model_files import ModelFiles
from trainer.spec.errors import RequestError
from trainer.spec.recipe.hf_config import ADAPTER_WEIGHTS
from trainer.spec.sources.files import WEIGHTS, WEIGHTS_INDEX

READS_AT_ONCE = 8
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")
_MAX_HEADER_BYTES = 100 << 20
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class StoredTensor(NamedTuple):
    file: str
    start: int
    dtype: str
    shape: list[int]

    def rows(self, files: ModelFiles, first: int, end: int) -> np.ndarray:
        """Read a range of rows. In a stack of matrices, the row numbers run on across the matrices."""
        dtype, inner = np.dtype(_DTYPES[self.dtype]), self.shape[1:][-1:]
        size = math.prod(inner) * dtype.itemsize
        content = files.read(self.file, self.start + first * size, self.start + end * size)
        return np.frombuffer(content, dtype).reshape(end - first, *inner)


def list_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    all_tensors: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(READS_AT_ONCE) as pool:
        for tensors in pool.map(lambda name: _read_header(files, name), _file_names(files)):
            if duplicates := all_tensors.keys() & tensors.keys():
                raise RequestError(f"{files.origin} holds the tensor {min(duplicates)} twice.")
            all_tensors |= tensors
    return all_tensors


def list_adapter_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    if files.size(ADAPTER_WEIGHTS) is None:
        raise _lacking(files, ADAPTER_WEIGHTS, ["adapter_model.bin"], "peft")
    return _read_header(files, ADAPTER_WEIGHTS)


def _file_names(files: ModelFiles) -> list[str]:
    if files.size(WEIGHTS) is not None:
        return [WEIGHTS]
    if (index := files.read_whole(WEIGHTS_INDEX, _MAX_HEADER_BYTES)) is not None:
        try:
            names = sorted(set(json.loads(index)["weight_map"].values()))
            if names and not any("/" in name for name in names):
                return names
        except _MALFORMED:
            pass
        raise RequestError(f"{files.origin}/{WEIGHTS_INDEX} is damaged.", hint="Copy it again.")
    raise _lacking(files, WEIGHTS, _PICKLES, "transformers")


def _lacking(files: ModelFiles, expected: str, pickles: Sequence[str], library: str) -> RequestError:
    if pickle := next((name for name in pickles if files.size(name) is not None), None):
        return RequestError(
            f"{files.origin} has only a pickle ({pickle}), which can run code and so is never read.",
            hint=f"If you trust it, load it with {library}, and write safetensors with save_pretrained.",
        )
    hint = "Every worker must find the model's files there."
    return RequestError(f"{files.origin} has no {expected}.", hint=hint)


def _read_header(files: ModelFiles, name: str) -> dict[str, StoredTensor]:
    if (size := files.size(name)) is None:
        raise RequestError(f"{files.origin} lacks {name}, which its index names.", hint="Copy it again.")
    try:
        length = int.from_bytes(files.read(name, 0, min(8, size)), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError
        header = json.loads(files.read(name, 8, 8 + length))
        header.pop("__metadata__", None)
        return {key: _tensor(name, key, entry, 8 + length, size) for key, entry in header.items()}
    except _MALFORMED:
        raise RequestError(
            f"{files.origin}/{name} is cut short, or is no safetensors file.",
            hint="Copy it again. After `git clone`, it takes `git lfs pull`.",
        ) from None


def _tensor(file: str, name: str, entry: dict[str, Any], base: int, size: int) -> StoredTensor:
    (start, end), dtype = entry["data_offsets"], entry["dtype"]
    if dtype not in _DTYPES:
        raise RequestError(
            f"{file}: {name} is of the type {dtype!s:.20}, which is not supported.",
            hint="Use the model's unquantized weights.",
        )
    needed = math.prod(entry["shape"]) * np.dtype(_DTYPES[dtype]).itemsize
    if not (isinstance(start, int) and 0 <= start == end - needed <= size - base - needed):
        raise ValueError
    return StoredTensor(file, base + start, dtype, entry["shape"])
