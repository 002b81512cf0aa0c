"""`podctl export`: a folder that transformers loads."""

import json
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict

from trainer.data.chat import Chat
from trainer.data.tokenizer import BYTE_MARKS, Tokenizer
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.files import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX
from trainer.spec.hf_config import CONFIG, export_config
from trainer.weights.names import counterpart
from trainer.weights.opened import Opened


def export(opened: Opened, out: str, dtype: str | None, shard_bytes: int) -> dict[str, Any]:
    model, tokenizer, folder = opened.model, opened.tokenizer, epath.Path(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RequestError(f"{out} is not empty.", hint="Name a new folder.")
    dtype, stop_ids = dtype or opened.precision or "float32", list(dict.fromkeys(Chat(tokenizer).stop_ids()))
    config = export_config(model.sizes, model.vocab_size, as_scorer=not model.parts.writes)
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": stop_ids if stop_ids[1:] else stop_ids[0]}
    files = _tokenizer_files(tokenizer) | {GENERATION_CONFIG: _encoded(ids)}
    # Last, so that a folder that has it is whole.
    files[CONFIG] = _encoded(config | ids | {"torch_dtype": dtype, "dtype": dtype})
    tensors = dict(_tensors(opened, config["model_type"]))
    shards = _shards(
        {name: jnp.dtype(dtype).itemsize * tensor.size for name, tensor in tensors.items()}, shard_bytes
    )
    total = jnp.dtype(dtype).itemsize * sum(tensor.size for tensor in tensors.values())
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        files = {WEIGHTS_INDEX: _encoded({"metadata": {"total_size": total}, "weight_map": places})} | files
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, names in shards.items():
            narrowed = {name: _narrowed(name, tensors[name], dtype) for name in names}
            (folder / file).write_bytes(safetensors.numpy.save(narrowed, {"format": "pt"}))
        for file, content in files.items():
            (folder / file).write_bytes(content)
    except OSError as error:
        raise WorkError(f"Cannot write to {out}: {error}.", hint="Empty it before you try again.") from None
    return {"architecture": config["architectures"][0], "dtype": dtype, "bytes": total}


def _tensors(opened: Opened, family: str) -> Iterator[tuple[str, np.ndarray]]:
    """Views, without the vocabulary's padding."""
    sizes = opened.model.sizes.model_copy(update={"family": family})
    for path, leaf in flatten_dict(opened.load()).items():
        theirs, stacked = counterpart(path, leaf.shape, sizes, opened.model.vocab_size), np.asarray(leaf)
        for place, name in theirs.names.items():
            tensor = stacked[place].T if theirs.is_transposed else stacked[place]
            yield name, (tensor[None] if tensor.ndim < len(theirs.shape) else tensor)[: theirs.shape[0]]


def _narrowed(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and np.abs(tensor).max() > np.finfo(np.float16).max:
        raise RequestError(f"{name} has values too large for float16.", hint="Use --dtype bfloat16.")
    return np.ascontiguousarray(tensor, jnp.dtype(dtype))


def _shards(sizes: dict[str, int], most_bytes: int) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    filled = math.inf
    for name, size in sizes.items():
        if filled + size > most_bytes:
            groups, filled = [*groups, []], 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": names for n, names in enumerate(groups, 1)}


def _tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    own = tokenizer.files
    is_json = not (own and own.name.lower().endswith(".model"))
    given = json.loads(own.beside.get(TOKENIZER_CONFIG, b"{}")) if own else {}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast" if is_json else "LlamaTokenizer",
        **tokenizer.named_marks,
    }
    files = {"tokenizer.json" if is_json else "tokenizer.model": own.content if own else _byte_tokenizer()}
    if tokenizer.chat_template:  # In both places, for older and newer readers.
        given["chat_template"], files[CHAT_TEMPLATE] = (
            tokenizer.chat_template,
            tokenizer.chat_template.encode(),
        )
    return files | {TOKENIZER_CONFIG: _encoded(config | given)}


def _byte_tokenizer() -> bytes:
    """A BPE with no merges and no characters, so that all text falls back on its bytes."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return _encoded(
        {
            "version": "1.0",
            "added_tokens": [{"id": token, "content": mark, **flags} for mark, token in BYTE_MARKS.items()],
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [start, text],
                "pair": [start, text, start, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [BYTE_MARKS["<s>"]], "tokens": ["<s>"]}},
            },
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)} | BYTE_MARKS,
                "merges": [],
            },
        }
    )


def _encoded(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
