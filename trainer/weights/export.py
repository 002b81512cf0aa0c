"""`podctl export`: a folder that transformers loads, written one tensor at a time."""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.checkpoints.integrity import digest
from trainer.data.tokenization.chat import Chat
from trainer.spec.errors import FinalError, RequestError
from trainer.spec.recipe.hf_config import CONFIG
from trainer.spec.sources.files import GENERATION_CONFIG, WEIGHTS, WEIGHTS_INDEX
from trainer.weights.export_config import MODELING, export_config
from trainer.weights.export_folder import ExportFolder
from trainer.weights.export_tokenizer import json_file, tokenizer_files
from trainer.weights.names import counterparts, zero_tensors
from trainer.weights.opened import InferenceModel
from trainer.weights.streaming import WeightStream, open_stream

Shapes = Mapping[str, tuple[int, ...]]

_TYPE_NAMES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_VALUES_AT_ONCE = 1 << 17


def export(
    opened: InferenceModel,
    out: str,
    dtype: str | None,
    shard_bytes: int,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    model, dtype = opened.model, dtype or (opened.saved.recipe.train.precision if opened.saved else "float32")
    config = export_config(model.sizes, model.vocab_size, as_scorer=not model.variant.generates)
    stream = open_stream(opened)
    tensors = _Tensors(opened, config["model_type"], stream)
    sizes = {name: jnp.dtype(dtype).itemsize * math.prod(shape) for name, shape in tensors.shapes.items()}
    shards, total = _shards(sizes, shard_bytes), sum(sizes.values())
    headers = {file: _header(names, tensors.shapes, sizes, dtype) for file, names in shards.items()}
    small = _small_files(opened, config, dtype, shards, total)
    plan = {"model": model.sizes.origin, "dtype": dtype, "shard_bytes": shard_bytes}
    plan["digest"] = digest([stream.fingerprint, config, list(sizes)])
    file_sizes = {file: len(headers[file]) + sum(map(sizes.__getitem__, shards[file])) for file in shards}

    with ExportFolder(out, plan, file_sizes, small) as folder:
        pending = {file: names for file, names in shards.items() if file not in folder.finished}
        wanted = set(itertools.chain(*pending.values()))
        done = kept = total - sum(map(sizes.__getitem__, wanted))
        values = tensors.read(wanted)
        try:
            for file, names in pending.items():
                with folder.writing(file) as write:
                    write(headers[file])
                    for name in names:
                        for block in _blocks(name, next(values), dtype):
                            write(block)
                            on_progress(done := done + len(block), total)
            next(values, None)  # which finishes the last checksum
        except (FinalError, _TooLarge):  # No later try could finish it.
            folder.discard()
            raise
        folder.finish()
    kind = {"architecture": config["architectures"][0], "has_own_code": "auto_map" in config}
    return kind | {"dtype": dtype, "bytes": total, "kept_bytes": kept}


class _Tensors:
    """Under transformers' names, and without the vocabulary's padding."""

    def __init__(self, opened: InferenceModel, family: str, stream: WeightStream) -> None:
        sizes, self._stream = opened.model.sizes.model_copy(update={"family": family}), stream
        self._counterparts = counterparts(opened.model.abstract, sizes, opened.model.vocab_size)
        self._zeros = zero_tensors(sizes)
        self.shapes = {
            name: each.shape for each in self._counterparts.values() for name in each.names.values()
        } | self._zeros

    def read(self, wanted: Collection[str]) -> Iterator[np.ndarray]:
        """In the order of `shapes`. An array of ours is read to its end or not at all, for its checksum."""
        for path, theirs in self._counterparts.items():
            if any(name in wanted for name in theirs.names.values()):
                for name, ours in zip(theirs.names.values(), self._stream.read(path), strict=True):
                    if name in wanted:
                        yield theirs.exported(ours)
        yield from (np.zeros(shape, np.float32) for name, shape in self._zeros.items() if name in wanted)


class _TooLarge(RequestError):
    pass


def _blocks(name: str, tensor: np.ndarray, dtype: str) -> Iterator[bytes]:
    """A few rows at a time, so that transposing and narrowing make no second copy."""
    rows = max(_VALUES_AT_ONCE // max(math.prod(tensor.shape[1:]), 1), 1)
    for first in range(0, len(tensor) if tensor.size else 0, rows):
        block = tensor[first : first + rows]
        if dtype == "float16" and np.abs(block).max() > np.finfo(np.float16).max:
            raise _TooLarge(f"{name} has values too large for float16.", hint="Use --dtype bfloat16.")
        yield np.ascontiguousarray(block, jnp.dtype(dtype)).tobytes()


def _header(names: list[str], shapes: Shapes, sizes: Mapping[str, int], dtype: str) -> bytes:
    """Of a safetensors file. The library writes one only from tensors that are all in memory."""
    spans = itertools.pairwise(itertools.accumulate((sizes[name] for name in names), initial=0))
    entries = {
        name: {"dtype": _TYPE_NAMES[dtype], "shape": shapes[name], "data_offsets": span}
        for name, span in zip(names, spans, strict=True)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _shards(sizes: Mapping[str, int], max_bytes: int) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    filled = math.inf
    for name, size in sizes.items():
        if filled + size > max_bytes:
            groups, filled = [*groups, []], 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": names for n, names in enumerate(groups, 1)}


def _small_files(
    opened: InferenceModel, config: dict[str, Any], dtype: str, shards: Mapping[str, list[str]], total: int
) -> dict[str, bytes]:
    tokenizer = opened.tokenizer
    stop_ids = list(dict.fromkeys(Chat(tokenizer).stop_ids()))
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": stop_ids if stop_ids[1:] else stop_ids[0]}
    files = tokenizer_files(tokenizer) | {GENERATION_CONFIG: json_file(ids)}
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        files[WEIGHTS_INDEX] = json_file({"metadata": {"total_size": total}, "weight_map": places})
    if "auto_map" in config:
        files[f"{MODELING}.py"] = Path(__file__).with_name(f"{MODELING}.py").read_bytes()
    # Last, so that a folder that has it is whole.
    return files | {CONFIG: json_file(config | ids | {"torch_dtype": dtype, "dtype": dtype})}
