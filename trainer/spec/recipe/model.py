"""The `model` section of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trainer.spec.errors import suggest
from trainer.spec.recipe.presets import PRESETS, SIZE_KEYS
from trainer.spec.recipe.section import Count, InvalidValue, Name, Number, OnlyIf, Positive, Section, Whole
from trainer.spec.recipe.user_code import ClassName, Options, check_has_code

MAX_EXPERTS = 4096
MAX_EXPERTS_PER_TOKEN = 64

Kernel = Literal["auto", "pallas", "reference"]
Remat = Literal["none", "dots", "attention", "full"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
Family = Literal[
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3_moe",
    "qwen2_moe",
    "cohere2_moe",
    "gemma3_text",
    "podctl",
]

_LLAMA3 = OnlyIf("`type` is llama3", lambda own, _: own.type == "llama3")
_EXPERTS = OnlyIf("the model has `experts`", lambda own, _: own.experts)
_SEVERAL = OnlyIf("`experts_per_token` is more than 1", lambda own, _: own.experts_per_token > 1)
# A preset acts only through the keys that it fills in, so its name never counts as an effect.
_FILLS = OnlyIf("the recipe leaves out some key that it fills in", lambda *_: False)


class RopeScaling(Section):
    type: Literal["linear", "llama3"]
    """`linear` slows every frequency, and `llama3` only the low ones."""
    factor: Positive
    """How many times slower."""
    low_freq_factor: Annotated[Positive, _LLAMA3] = 1.0
    """A frequency with fewer turns than this in the original length is slowed in full."""
    high_freq_factor: Annotated[Positive, _LLAMA3] = 4.0
    """One with more turns than this is left alone."""
    original_max_position_embeddings: Annotated[Count, _LLAMA3] = 8192
    """The original length."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise InvalidValue("high_freq_factor", "should be greater than low_freq_factor")
        return self


class Model(Section):
    origin: Name | None = Field(None, alias="from")
    """[Weights to start from](weights.md): a Hub id, a folder or `run:NAME`. It fills in the architecture."""
    base: Name | None = None
    """The model under a [PEFT adapter](weights.md#peft-adapters) in `from`. Null: the one that it names."""
    preset: Annotated[str | None, _FILLS] = None
    """A [named model](#presets). It fills in the five sizes that follow, and more; any that you give wins."""
    dim: Count
    """Width of the residual stream."""
    layers: Count
    """Number of decoder layers."""
    heads: Count
    """Query heads."""
    kv_heads: Count
    """Key and value heads; a divisor of `heads`. Without a preset it defaults to `heads`."""
    ffn_dim: Count
    """Hidden width of the feed-forward, or of each expert."""
    activation: Activation = "silu"
    """Of the feed-forward's gate. `silu` makes it SwiGLU, either `gelu` GeGLU, and `relu2` squares a ReLU."""
    given_head_dim: Count | None = Field(None, alias="head_dim")
    """Width of a head. Null: `dim / heads`."""
    vocab_size: Count | None = None
    """Null takes the tokenizer's size."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary position embedding."""
    rope_scaling: RopeScaling | None = None
    """Scales the rotary embedding for longer texts."""
    qkv_bias: bool = False
    """Queries, keys and values have biases, as in Qwen 2."""
    qk_norm: bool = False
    """Each head's queries and keys go through RMSNorm, as in Qwen 3."""
    attention_scale: Positive | None = None
    """Multiplies the attention scores. Null: one over the square root of `head_dim`."""
    family: Family | None = None
    """The `model_type` of an export. Null: the plainest that fits."""
    max_length: Count | None = None
    """The longest text that an export takes. Null: `data.sequence_length`, or that of `from` if longer."""
    norm_epsilon: Positive = 1e-5
    """Added to the mean square in RMSNorm."""
    post_norms: bool = False
    """The outputs of attention and of the feed-forward go through RMSNorm too, as in Gemma."""
    zero_centered_norms: bool = False
    """RMSNorm multiplies by 1 plus its weight, which starts at 0, as in Gemma."""
    scale_embeddings: bool = False
    """A token's embedding is multiplied by the square root of `dim`, as in Gemma."""
    sliding_window: Count | None = None
    """The most tokens that one attends to, itself included. Null: all before it in its document."""
    global_every: Count | None = None
    """With 6, five local layers, which have the window, precede each global one. Null: all have it."""
    local_rope_theta: Positive | None = None
    """With `global_every`: the local layers' own base, which `rope_scaling` leaves alone."""
    parallel_block: bool = False
    """Attention and the feed-forward read the same input through one norm, as in PaLM."""
    tied_embeddings: bool = False
    """One matrix embeds the tokens and scores them."""
    experts: Annotated[Whole, Field(ge=2, le=MAX_EXPERTS)] | None = None
    """Makes each feed-forward a [mixture](models.md#mixture-of-experts) of this many. Null: dense."""
    experts_per_token: Annotated[Count, Field(le=MAX_EXPERTS_PER_TOKEN), _EXPERTS] = 2
    """How many the router chooses."""
    shared_experts: Annotated[Whole, Field(ge=0)] = 0
    """Further experts, which every token goes through."""
    normalize_gates: Annotated[bool, _EXPERTS, _SEVERAL] = True
    """Scale the chosen experts' probabilities to sum to 1."""
    capacity_factor: Positive | None = None
    """An expert drops what exceeds this multiple of an even share of a device's tokens. Null: drops none."""
    balance_loss: Annotated[Number, Field(ge=0), _EXPERTS] = 0.01
    """Weight of the loss that evens out the experts' loads."""
    router_z_loss: Annotated[Number, Field(ge=0), _EXPERTS] = 0.001
    """Weight of the loss that keeps the router's logits small."""
    attention: Kernel = "auto"
    """The attention [kernel](models.md#kernels). `auto` is `pallas` on a TPU, and `reference` elsewhere."""
    grouped_matmul: Annotated[Kernel, _EXPERTS] = "auto"
    """The experts' kernel, chosen in the same way."""
    remat: Remat = "full"
    """How much the backward pass [recomputes](planning.md#remat), from the least to the most."""
    layer: ClassName | None = None
    """`file.py:Class`: [your own decoder layer](own-code.md#a-layer)."""
    options: Options = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for that class."""

    def __hash__(self) -> int:
        """Flax hashes a module's attributes, and `options` is a dict."""
        return hash(self.model_dump_json())

    @model_validator(mode="before")
    @classmethod
    def _fill_sizes(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None or key not in SIZE_KEYS}
        preset = given.get("preset")
        if preset is None:
            if missing := [key for key in SIZE_KEYS if key not in given and key != "kv_heads"]:
                raise InvalidValue(
                    "preset",
                    f"missing, and so are the sizes {', '.join(missing)}",
                    f"Give model.from, or the sizes, or one of: {', '.join(PRESETS)}.",
                )
            return {"kv_heads": given["heads"], **given}
        if str(preset) not in PRESETS:
            raise InvalidValue(
                "preset", f"unknown preset '{preset}'", suggest(str(preset), PRESETS, "presets")
            )
        return {**PRESETS[preset], **given}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.given_head_dim and self.given_head_dim % 2:
            raise InvalidValue("head_dim", f"should be even, not {self.given_head_dim}")
        if not self.given_head_dim and self.dim % (2 * self.heads):
            raise InvalidValue(
                "dim",
                f"{self.dim} does not split into {self.heads} heads of even width",
                f"Use a multiple of {2 * self.heads}.",
            )
        if self.heads % self.kv_heads:
            raise InvalidValue("kv_heads", f"{self.kv_heads} does not divide model.heads ({self.heads})")
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.experts and self.experts_per_token > self.experts:
            raise InvalidValue(
                "experts_per_token", f"{self.experts_per_token} is more than model.experts ({self.experts})"
            )
        for key in ("shared_experts", "capacity_factor"):
            if getattr(self, key) and not self.experts:
                raise InvalidValue(key, "the model has no experts", "Set model.experts, or remove this key.")
        return self

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_has_code(self.options, self.layer, "model.layer")
        if self.base and not self.origin:
            raise InvalidValue(
                "base", "needs a PEFT adapter in model.from", "To start from it, name it in model.from."
            )
        for key, needed in (("global_every", "sliding_window"), ("local_rope_theta", "global_every")):
            if getattr(self, key) and not getattr(self, needed):
                raise InvalidValue(
                    key, f"means nothing without model.{needed}", "Set that, or set this to null."
                )
        return self

    @property
    def head_dim(self) -> int:
        return self.given_head_dim or self.dim // self.heads

    def is_global(self, layer: Any) -> Any:
        """Whether the layer of this number, from 0, is exempt from the window. The number may be traced."""
        return (layer + 1) % self.global_every == 0 if self.global_every else False

    def settled_as(self, saved: "Model") -> Self:
        """Adopt what the trainer settled from the weights and the tokenizer when the run of `saved` began."""
        keys = (
            {"vocab_size", "tied_embeddings"} if self.origin else set() if self.vocab_size else {"vocab_size"}
        )
        return self.model_copy(update=saved.model_dump(include=keys))

    def for_inference(self) -> Self:
        """An expert that drops tokens would make each depend on its neighbours in the batch."""
        return self.model_copy(update={"capacity_factor": None, "remat": "none"})

    def kernel_names(self, platform: str) -> dict[str, str]:
        """`pallas` or `reference`, for each kernel that the model has."""
        wanted = {"attention": self.attention} | (
            {"grouped_matmul": self.grouped_matmul} if self.experts else {}
        )
        usual = "pallas" if platform == "tpu" else "reference"
        return {job: usual if name == "auto" else name for job, name in wanted.items()}
