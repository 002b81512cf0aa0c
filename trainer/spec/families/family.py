"""The base class of a model family. It behaves as Llama does, so a family overrides only what differs.

A family translates between two dictionaries: transformers' `config.json`, and the keys of a recipe's `model`.
`write` need not check that the family can express a model, because an export reads its own config back and
compares the two models.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

Config = dict[str, Any]  # the content of `config.json`
Keys = dict[str, Any]  # the keys of a recipe's `model`

SIZE_KEYS = ("dim", "layers", "heads", "kv_heads", "ffn_dim")
LOCAL, GLOBAL = "sliding_attention", "full_attention"  # the values of `layer_types`
SCORER_SUFFIX = "ForSequenceClassification"

_RENAMED = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "vocab_size": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
}
# Each activation has these names in transformers. An export uses the first.
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new"),
    "relu": ("relu",),
    "relu2": ("relu2",),
}
_ROPE_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# These keys change the arithmetic in some family. The decoder supports only null and the values listed.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}


class Unsupported(Exception):
    """A config has a value that the decoder would not compute as transformers does."""

    def __init__(self, key: str, value: Any, reason: str = "") -> None:
        self.key, self.value = f"{reason}: {key}" if reason else key, value


class Conversion(NamedTuple):
    """How the values of a family's tensor differ from ours, apart from being transposed."""

    factor: int = 1  # Their tensor is ours times this.
    # Their RoPE pairs neighbouring features, as GPT-J's does, and ours pairs the two halves of a head.
    is_interleaved: bool = False


class Family:
    model_type: ClassVar[str]
    class_name: ClassVar[str]  # transformers adds `ForCausalLM` to it.
    scorer_suffix: ClassVar[str | None] = SCORER_SUFFIX  # None if transformers has no reward model for it
    multimodal_type: ClassVar[str | None] = None  # A config of this type holds the family's in `text_config`.
    rank: ClassVar[int] = 1  # An export takes the family of the lowest rank that can express the model.
    defaults: ClassVar[Config] = {}  # transformers assumes these for keys that a config leaves out.
    options: ClassVar[Keys] = {}  # These recipe keys hold for every model of the family.
    presets: ClassVar[dict[str, Keys]] = {}
    ffn_key: ClassVar[str] = "intermediate_size"
    activation_key: ClassVar[str] = "hidden_act"

    def read(self, config: Config) -> Keys:
        """Return the keys that a config means. `config` already has the family's `defaults`."""
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        for key, value in (config | rope).items():
            if key in _SUPPORTED_VALUES and value is not None and value not in _SUPPORTED_VALUES[key]:
                raise Unsupported(key, value)
        keys = {ours: config[theirs] for ours, theirs in _RENAMED.items()}
        head_dim = config.get("head_dim")
        return keys | {
            "family": self.model_type,
            "kv_heads": config.get("num_key_value_heads") or keys["heads"],
            "ffn_dim": config[self.ffn_key],
            "head_dim": None if head_dim and head_dim * keys["heads"] == keys["dim"] else head_dim,
            "rope_theta": rope.get("rope_theta", config["rope_theta"]),
            "rope_scaling": read_rope_scaling(rope),
            "activation": self._read_activation(config),
            "max_length": config.get("max_position_embeddings"),
            "tied_embeddings": config.get("tie_word_embeddings", False),
            **self.options,
        }

    def write(self, model: Keys) -> Config:
        """Return a config for the model, whose `head_dim` and `vocab_size` are filled in.

        It uses the keys of transformers 4, which transformers 5 and most other programs read too.
        """
        return {
            "model_type": self.model_type,
            **{theirs: model[ours] for ours, theirs in _RENAMED.items()},
            "num_key_value_heads": model["kv_heads"],
            "head_dim": model["head_dim"],
            "intermediate_size": model["ffn_dim"],
            self.ffn_key: model["ffn_dim"],
            self.activation_key: _ACTIVATIONS[model["activation"]][0],
            "rope_theta": model["rope_theta"],
            "rope_scaling": _write_rope_scaling(model["rope_scaling"]),
            **({"max_position_embeddings": model["max_length"]} if model["max_length"] else {}),
            "tie_word_embeddings": model["tied_embeddings"],
        }

    def layer_tensors(self, model: Keys) -> dict[str, str]:
        """Map the path of each weight within a layer to its tensor's name. `{}` is an expert's number."""
        names = {
            "attention_norm.scale": "input_layernorm.weight",
            "feed_forward_norm.scale": "post_attention_layernorm.weight",
            "attention.query": "self_attn.q_proj.weight",
            "attention.key": "self_attn.k_proj.weight",
            "attention.value": "self_attn.v_proj.weight",
            "attention.output": "self_attn.o_proj.weight",
            "attention.query_bias": "self_attn.q_proj.bias",
            "attention.key_bias": "self_attn.k_proj.bias",
            "attention.value_bias": "self_attn.v_proj.bias",
            "attention.query_norm.scale": "self_attn.q_norm.weight",
            "attention.key_norm.scale": "self_attn.k_norm.weight",
            "feed_forward.router": "mlp.gate.weight",
        }
        block = "mlp.experts.{}" if model["experts"] else "mlp"
        for matrix in ("gate", "up", "down"):
            names[f"feed_forward.{matrix}"] = f"{block}.{matrix}_proj.weight"
            names[f"feed_forward.shared.{matrix}"] = f"mlp.shared_expert.{matrix}_proj.weight"
        if model["post_norms"] or model["reordered_norms"]:
            # In such a layer, `post_attention_layernorm` has another meaning.
            names["post_attention_norm.scale"] = "post_attention_layernorm.weight"
            names["feed_forward_norm.scale"] = "pre_feedforward_layernorm.weight"
            names["post_feed_forward_norm.scale"] = "post_feedforward_layernorm.weight"
        return names

    def conversion(self, path: str) -> Conversion:
        """Say how the tensor differs from the weight that has this path within a layer."""
        return Conversion()

    def zero_tensors(self, model: Keys) -> dict[str, tuple[int, ...]]:
        """Give the shapes of a layer's tensors that the decoder lacks. They must hold only zeros."""
        return {}

    def standard_name(self, name: str) -> str:
        """Return the name in `layer_tensors` of a tensor that was saved under this name."""
        return name

    def keeps_tokenizer(self, tokenizer_json: Mapping[str, Any]) -> bool:
        """Say whether `AutoTokenizer` uses this `tokenizer.json` as it is, for a model of the family."""
        return True

    def _read_activation(self, config: Config) -> str:
        name = config.get(self.activation_key) or "silu"
        for ours, theirs in _ACTIVATIONS.items():
            if name in theirs:
                return ours
        raise Unsupported(self.activation_key, name)


def preset(*sizes: int, **options: Any) -> Keys:
    """Build a preset from the values of `SIZE_KEYS` and any other keys. It has no vocabulary size."""
    return dict(zip(SIZE_KEYS, sizes, strict=True)) | options


def read_rope_scaling(rope: Config) -> Keys | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind not in ("linear", "llama3"):
        raise Unsupported("rope_type", kind)
    return {"type": kind} | {key: rope[key] for key in _ROPE_SCALING_KEYS if key in rope}


def _write_rope_scaling(scaling: Keys | None) -> Config | None:
    if scaling is None:
        return None
    keys = ("factor",) if scaling["type"] == "linear" else _ROPE_SCALING_KEYS
    return {key: scaling[key] for key in keys} | {"rope_type": scaling["type"]}


def read_experts(config: Config, *, normalize_gates: bool) -> Keys:
    if normalize_gates and config["num_experts_per_tok"] == 1:
        raise Unsupported("num_experts_per_tok", 1, "gates that sum to 1")
    return {
        "experts": config.get("num_experts") or config["num_local_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "normalize_gates": normalize_gates,
        "balance_loss": config.get("router_aux_loss_coef", 0.001),
        "router_z_loss": 0,
    }


def write_experts(model: Keys) -> Config:
    return {
        "num_experts": model["experts"],
        "num_experts_per_tok": model["experts_per_token"],
        "norm_topk_prob": model["normalize_gates"] and model["experts_per_token"] > 1,
        "router_aux_loss_coef": model["balance_loss"],
    }


def read_uniform_window(config: Config) -> int | None:
    """Read the window of a family whose layers alternate unless `layer_types` says that they are alike."""
    kinds = set(config.get("layer_types") or ())
    if kinds not in ({LOCAL}, {GLOBAL}):
        raise Unsupported("layer_types", config.get("layer_types"), "a sliding window in only some layers")
    return config["sliding_window"] if kinds == {LOCAL} else None


def write_layer_types(model: Keys) -> list[str]:
    is_global = every_nth(model["global_every"], model["layers"])
    return [GLOBAL if flag or not model["sliding_window"] else LOCAL for flag in is_global]


def write_required_window(model: Keys) -> Config:
    """Write the layers' windows for a family whose config needs a window even if no layer uses it."""
    window = model["sliding_window"] or model["max_length"] or 1
    return {"layer_types": write_layer_types(model), "sliding_window": window}


def every_nth(n: int | None, layers: int) -> list[bool]:
    """Flag every nth layer, counting from 1, or no layer.

    >>> every_nth(2, 5)
    [False, True, False, True, False]
    """
    return [is_every_nth(layer, n) for layer in range(layers)]


def is_every_nth(layer: int, n: int | None) -> bool:
    """Say whether `every_nth` flags the layer that has this index, which counts from 0."""
    return n is not None and (layer + 1) % n == 0


def read_every_nth(config: Config, key: str, flagged: Any) -> int | None:
    """Invert `every_nth`, for a list in the config that has the value `flagged` for every nth layer."""
    values: Sequence[Any] = config[key]
    n = values.index(flagged) + 1 if flagged in values else None
    if [value == flagged for value in values] != every_nth(n, config["num_hidden_layers"]):
        raise Unsupported(key, values, "layers that differ at uneven distances")
    return n
