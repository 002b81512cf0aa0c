"""What transformers calls each of the decoder's weights."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from trainer.models.adapters import Weights
from trainer.spec.recipe.model import Model

Path = tuple[str, ...]

EMBEDDING, UNEMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
_OF_THE_MODEL = {
    ("embedding",): EMBEDDING,
    ("final_norm", "scale"): "model.norm.weight",
    ("unembedding",): UNEMBEDDING,
    ("head",): HEAD,
}
_OF_A_LAYER: dict[Path, str] = {
    ("attention_norm", "scale"): "input_layernorm.weight",
    ("feed_forward_norm", "scale"): "post_attention_layernorm.weight",
    ("attention", "query"): "self_attn.q_proj.weight",
    ("attention", "key"): "self_attn.k_proj.weight",
    ("attention", "value"): "self_attn.v_proj.weight",
    ("attention", "output"): "self_attn.o_proj.weight",
    ("attention", "query_bias"): "self_attn.q_proj.bias",
    ("attention", "key_bias"): "self_attn.k_proj.bias",
    ("attention", "value_bias"): "self_attn.v_proj.bias",
    ("attention", "query_norm", "scale"): "self_attn.q_norm.weight",
    ("attention", "key_norm", "scale"): "self_attn.k_norm.weight",
}
_WITH_POST_NORMS: dict[Path, str] = _OF_A_LAYER | {
    ("post_attention_norm", "scale"): "post_attention_layernorm.weight",
    ("feed_forward_norm", "scale"): "pre_feedforward_layernorm.weight",
    ("post_feed_forward_norm", "scale"): "post_feedforward_layernorm.weight",
}
_OF_MIXTRAL = {"gate": "w1", "down": "w2", "up": "w3"}


class Counterpart(NamedTuple):
    """The tensors that are stacked into one of ours."""

    stack: tuple[int, ...]  # layers and experts, as far as it has them
    names: dict[tuple[int, ...], str]  # by their place in the stack
    shape: tuple[int, ...]  # of each
    is_transposed: bool
    factor: int = 1  # by which theirs is larger
    # The width of a head, if their RoPE pairs neighbouring features (as GPT-J does) and not the two halves.
    interleaved_head_dim: int | None = None

    def exported(self, ours: np.ndarray) -> np.ndarray:
        """One tensor of the stack. A view, unless it has to be converted."""
        if self.interleaved_head_dim:
            ours = _regrouped(ours, 2, self.interleaved_head_dim // 2)
        tensor = ours if self.factor == 1 else ours * np.float32(self.factor)
        tensor = tensor.T if self.is_transposed else tensor
        return (tensor[None] if tensor.ndim < len(self.shape) else tensor)[: self.shape[0]]

    def imported(self, theirs: Any) -> Any:
        """Undoes the conversion, on any part of the stack that is already [..., input, output]."""
        if self.interleaved_head_dim:
            theirs = _regrouped(theirs, self.interleaved_head_dim // 2, 2)
        return theirs if self.factor == 1 else theirs / np.float32(self.factor)


def _regrouped(matrix: Any, groups: int, width: int) -> Any:
    return matrix.reshape(*matrix.shape[:-1], -1, groups, width).swapaxes(-1, -2).reshape(matrix.shape)


def counterparts(weights: Weights, sizes: Model, vocab_size: int) -> dict[Path, Counterpart]:
    """Of all but the adapters, and what the user's own layer adds. `sizes.family` must be set."""
    leaves = sorted(flatten_dict(weights).items())
    return {
        path: _counterpart(path, leaf.shape, sizes, vocab_size)
        for path, leaf in leaves
        if path[0] != "layers" or _pattern(path[1:], sizes)
    }


def zero_tensors(sizes: Model) -> dict[str, tuple[int, ...]]:
    """The shapes of those that the family has and the decoder has not."""
    if sizes.family != "qwen2_moe":
        return {}
    shapes = {"shared_expert_gate": (1, sizes.dim)}
    if not sizes.shared_experts:
        shapes |= {f"shared_expert.{name}_proj": (0, sizes.dim) for name in ("gate", "up")}
        shapes["shared_expert.down_proj"] = (sizes.dim, 0)
    return {
        f"model.layers.{layer}.mlp.{name}.weight": shape
        for layer in range(sizes.layers)
        for name, shape in shapes.items()
    }


def _counterpart(path: Path, shape: tuple[int, ...], sizes: Model, vocab_size: int) -> Counterpart:
    if path[0] != "layers":
        is_table = path[0].endswith("embedding")
        own = (vocab_size, sizes.dim) if is_table else (1, sizes.dim) if path == ("head",) else shape
        return Counterpart((), {(): _OF_THE_MODEL[path]}, own, path == ("unembedding",))
    pattern = str(_pattern(path[1:], sizes))
    stack = shape[: 1 + pattern.count("{}")]
    places = itertools.product(*map(range, stack))
    names = {place: f"model.layers.{{}}.{pattern}".format(*place) for place in places}
    # Qwen2-MoE multiplies its shared expert by a sigmoid, which a gate of zeros holds at a half.
    factor = 2 if sizes.family == "qwen2_moe" and path[-2:] == ("shared", "down") else 1
    is_interleaved = sizes.family == "cohere2_moe" and path[-1] in ("query", "key")
    head_dim = sizes.head_dim if is_interleaved else None
    return Counterpart(stack, names, shape[len(stack) :][::-1], True, factor, head_dim)


def _pattern(path: Path, sizes: Model) -> str | None:
    """The name within a layer, with `{}` for an expert's number."""
    if path[:-1] in (("feed_forward",), ("feed_forward", "shared")) and path[-1] in ("router", *_OF_MIXTRAL):
        return _of_feed_forward(path[1:], sizes)
    return (_WITH_POST_NORMS if sizes.post_norms else _OF_A_LAYER).get(path)


def _of_feed_forward(path: Path, sizes: Model) -> str:
    name = path[-1]
    if not sizes.experts:
        return f"mlp.{name}_proj.weight"
    if path[0] == "shared":
        return f"mlp.shared_expert.{name}_proj.weight"
    block = "block_sparse_moe" if sizes.family == "mixtral" else "mlp"
    if name == "router":
        return f"{block}.gate.weight"
    return f"{block}.experts.{{}}.{expert_name(name, sizes)}"


def expert_name(matrix: str, sizes: Model) -> str:
    """Return the name of `gate`, `up` or `down` within one expert."""
    return f"{_OF_MIXTRAL[matrix]}.weight" if sizes.family == "mixtral" else f"{matrix}_proj.weight"
