"""What transformers calls each of the decoder's weights."""

import itertools
from typing import NamedTuple

from trainer.spec.model import Model

Path = tuple[str, ...]

UNEMBEDDING, HEAD = "lm_head.weight", "score.weight"
_OF_THE_MODEL = {
    ("embedding",): "model.embed_tokens.weight",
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
_OF_MIXTRAL = {"gate": "w1", "down": "w2", "up": "w3"}


class Counterpart(NamedTuple):
    """The tensors that are stacked into one of ours."""

    stack: tuple[int, ...]  # layers and experts, as far as it has them
    names: dict[tuple[int, ...], str]  # by their place in the stack
    shape: tuple[int, ...]  # of each
    is_transposed: bool


def counterpart(path: Path, shape: tuple[int, ...], sizes: Model, vocab_size: int) -> Counterpart:
    """`sizes.family` must be set."""
    if path[0] != "layers":
        is_table = path[0].endswith("embedding")
        own = (vocab_size, sizes.dim) if is_table else (1, sizes.dim) if path == ("head",) else shape
        return Counterpart((), {(): _OF_THE_MODEL[path]}, own, path == ("unembedding",))
    pattern = _OF_A_LAYER.get(path[1:]) or _of_feed_forward(path[-1], sizes)
    stack = shape[: 1 + pattern.count("{}")]
    places = itertools.product(*map(range, stack))
    names = {place: f"model.layers.{{}}.{pattern}".format(*place) for place in places}
    return Counterpart(stack, names, shape[len(stack) :][::-1], is_transposed=True)


def _of_feed_forward(name: str, sizes: Model) -> str:
    if not sizes.experts:
        return f"mlp.{name}_proj.weight"
    block = "block_sparse_moe" if sizes.family == "mixtral" else "mlp"
    if name == "router":
        return f"{block}.gate.weight"
    return f"{block}.experts.{{}}.{_OF_MIXTRAL[name] if sizes.family == 'mixtral' else f'{name}_proj'}.weight"
