"""Merge a PEFT folder's LoRA into the tensors of its base, as they are read."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from trainer.spec.errors import RequestError
from trainer.spec.recipe.hf_config import ADAPTER_CONFIG, MERGE_HINT, TENSOR_PREFIX, AdapterConfig
from trainer.weights.names import EMBEDDING, UNEMBEDDING
from trainer.weights.virtual import Tensor

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)(?=\.)")


def with_adapter(
    base: Mapping[str, Tensor],
    adapter: Mapping[str, Tensor],
    config: AdapterConfig,
    standard_name: Callable[[str], str | None],
    origin: str,
) -> dict[str, Tensor]:
    """Merge so as to compute what unmerged peft does, which may untie the head from the embedding."""
    tensors, modules = dict(base), defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in adapter.items():
        key = key.removeprefix(TENSOR_PREFIX)
        if factor := _FACTOR.fullmatch(key):
            modules[factor[1]][factor[2]] = tensor
        elif ".original_module." not in key and (name := standard_name(_WRAPPER.sub("", key))):
            tensors[name] = tensor
    # peft saves only the table that it adapts. If that was resized, so was the one that it is tied to.
    for name, other in ((EMBEDDING, UNEMBEDDING), (UNEMBEDDING, EMBEDDING)):
        is_tied = name in base and tensors.get(other) is base[name]
        if is_tied and tensors[name].shape != base[name].shape:
            tensors[other] = tensors[name]
    if not modules:
        raise RequestError(
            f"{origin} holds no LoRA matrices.", hint="Save the adapter again with save_pretrained."
        )
    for module, factors in modules.items():
        if not (name := standard_name(f"{module}.weight")):
            continue
        if name not in tensors or len(tensors[name].shape) != 2:
            raise RequestError(
                f"{origin} adapts {module:.120}, which is no matrix of its base.",
                hint=f"Check that the base is the one that it was trained on. Otherwise: {MERGE_HINT}",
            )
        rank, scale = config.rank_and_scale(module)
        is_lookup = name == EMBEDDING
        shape = tensors[name].shape
        _check(factors, shape[::-1] if is_lookup else shape, rank, config, f"{origin}: {module}")
        merge = _merged_lookup if is_lookup else _merged_matrix
        magnitude = factors.get("magnitude_vector")
        tensors[name] = merge(tensors[name], factors["A"], factors["B"], scale, magnitude)
    return tensors


def _check(
    factors: Mapping[str, Tensor], shape: tuple[int, ...], rank: int, config: AdapterConfig, place: str
) -> None:
    outputs, inputs = shape
    expected: dict[str, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
    expected |= {"magnitude_vector": (outputs,)} if config.use_dora else {}
    actual = {name: factor.shape for name, factor in factors.items()}
    if name := next((name for name in expected | actual if expected.get(name) != actual.get(name)), None):
        raise RequestError(
            f"{place}.lora_{name} is {actual.get(name, 'absent')}, and by the base and {ADAPTER_CONFIG} it "
            f"should be {expected.get(name, 'absent')}.",
            hint="Check that it was trained on this base, and that the files are all of one adapter.",
        )


def _floats(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)


def _merged_matrix(weight: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor | None) -> Tensor:
    """DoRA's `magnitude` is the length of each output's row."""

    def rows(first: int, end: int) -> np.ndarray:
        values = _floats(weight.rows(first, end)) + scale * _floats(b.rows(first, end)) @ _floats(a.whole())
        if magnitude:
            values *= (_floats(magnitude.rows(first, end)) / np.linalg.norm(values, axis=1))[:, None]
        return values

    return Tensor(weight.shape, rows)


def _merged_lookup(weight: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor | None) -> Tensor:
    """An embedding has a row for each input, so its factors are transposed and DoRA scales its columns."""
    by_token, by_rank = (functools.cache(lambda factor=factor: factor.whole().T) for factor in (a, b))
    left = Tensor(a.shape[::-1], lambda first, end: by_token()[first:end])
    right = Tensor(b.shape[::-1], lambda first, end: by_rank()[first:end])
    merged = _merged_matrix(weight, right, left, scale, None)
    if not magnitude:
        return merged

    @functools.cache
    def stretch() -> np.ndarray:
        squares = sum(np.square(block).sum(0, np.float64) for block in merged.blocks())
        return _floats(_floats(magnitude.whole()) / np.sqrt(squares))

    return Tensor(weight.shape, lambda first, end: merged.rows(first, end) * stretch())
