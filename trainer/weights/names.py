"""Map the decoder's weights to transformers' tensor names and layouts."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from trainer.models.abstract_model import AbstractModel
from trainer.models.stacks import Stack
from trainer.spec.families.family import Family
from trainer.spec.recipe.model import Model

Path = tuple[str, ...]

EMBEDDING, UNEMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
_OUTSIDE_THE_LAYERS: dict[Path, str] = {
    ("embedding",): EMBEDDING,
    ("final_norm", "scale"): "model.norm.weight",
    ("unembedding",): UNEMBEDDING,
    ("head",): HEAD,
}


class Counterpart(NamedTuple):
    """The tensors of transformers (theirs) that are stacked into one weight of the decoder (ours)."""

    stack: tuple[int, ...]  # the sizes of our leading axes: none, [layers] or [layers, experts]
    names: dict[tuple[int, ...], str]  # each tensor's name, by its index in the stack
    shape: tuple[int, ...]  # the shape of one tensor
    is_transposed: bool
    factor: int = 1  # their values are ours times this
    # This is set if their RoPE pairs neighbouring features (as GPT-J does) and not a head's two halves.
    interleaved_head_dim: int | None = None

    def exported(self, ours: np.ndarray) -> np.ndarray:
        """Convert one tensor of the stack. The result is a view unless its values have to change."""
        if self.interleaved_head_dim:
            ours = _regrouped(ours, 2, self.interleaved_head_dim // 2)
        tensor = ours if self.factor == 1 else ours * np.float32(self.factor)
        tensor = tensor.T if self.is_transposed else tensor
        return (tensor[None] if tensor.ndim < len(self.shape) else tensor)[: self.shape[0]]

    def imported(self, theirs: Any) -> Any:
        """Undo the conversion, on any part of the stack that is already [..., input, output]."""
        if self.interleaved_head_dim:
            theirs = _regrouped(theirs, self.interleaved_head_dim // 2, 2)
        return theirs if self.factor == 1 else theirs / self.factor


def _regrouped(matrix: Any, groups: int, width: int) -> Any:
    return matrix.reshape(*matrix.shape[:-1], -1, groups, width).swapaxes(-1, -2).reshape(matrix.shape)


def counterparts(model: AbstractModel, family: Family, vocab_size: int) -> dict[Path, Counterpart]:
    """Match each weight with its tensors. Adapters, and weights that the user's own layer adds, have none."""
    stacks = {stack.name: stack for stack in model.stacks}
    dim = model.settings.dim
    matches = {}
    shapes = {("embedding",): (vocab_size, dim), ("unembedding",): (vocab_size, dim), ("head",): (1, dim)}
    for path, leaf in sorted(flatten_dict(model.abstract).items()):
        if path[0] not in stacks:
            names: dict[tuple[int, ...], str] = {(): _OUTSIDE_THE_LAYERS[path]}
            matches[path] = Counterpart((), names, shapes.get(path, leaf.shape), path == ("unembedding",))
        elif match := _in_stack(stacks[path[0]], ".".join(map(str, path[1:])), leaf.shape, family):
            matches[path] = match
    return matches


def _in_stack(stack: Stack, path: str, shape: tuple[int, ...], family: Family) -> Counterpart | None:
    if not (pattern := family.layer_tensors(stack.model.model_dump()).get(path)):
        return None
    stacked = shape[: 1 + pattern.count("{}")]
    names: dict[tuple[int, ...], str] = {
        (index, *expert): f"model.layers.{stack.numbers[index]}.{pattern.format(*expert)}"
        for index, *expert in itertools.product(*map(range, stacked))
    }
    factor, is_interleaved = family.conversion(path)
    head_dim = stack.model.head_dim if is_interleaved else None
    return Counterpart(stacked, names, shape[len(stacked) :][::-1], True, factor, head_dim)


def shapes_of(matches: dict[Path, Counterpart]) -> dict[str, tuple[int, ...]]:
    return {name: match.shape for match in matches.values() for name in match.names.values()}


def zero_tensors(model: Model, family: Family) -> dict[str, tuple[int, ...]]:
    """Give the shapes of the tensors that the family has and the decoder lacks."""
    return {
        f"model.layers.{layer}.{name}": shape
        for layer in range(model.layers)
        for name, shape in family.zero_tensors(model.layer_at(layer).model_dump()).items()
    }
