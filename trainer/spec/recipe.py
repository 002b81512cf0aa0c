"""The recipe's schema. `docs/recipe-reference.md` is generated from the descriptions here."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.spec.accelerators import parse_accelerator
from trainer.spec.data import Data, Source
from trainer.spec.errors import RequestError, suggest
from trainer.spec.presets import PRESETS, SIZE_KEYS
from trainer.spec.section import Count, Fraction, InvalidValue, Name, Number, Positive, Section, Whole
from trainer.spec.yaml_file import KeyPath

MOST_DEFAULT_LANES = 64
MOST_EXPERTS = 4096
MOST_EXPERTS_PER_TOKEN = 64

Kernel = Literal["auto", "pallas", "reference"]
Remat = Literal["none", "dots", "attention", "full"]


class Model(Section):
    preset: str | None = None
    """A [named model](#presets). It fills in the five sizes that follow, and more; any that you give wins."""
    dim: Count
    """Width of the residual stream."""
    layers: Count
    """Number of decoder layers."""
    heads: Count
    """Query heads. Each is `dim / heads` wide."""
    kv_heads: Count
    """Key and value heads; a divisor of `heads`. Without a preset it defaults to `heads`."""
    ffn_dim: Count
    """Hidden width of the SwiGLU feed-forward, or of each expert."""
    vocab_size: Count | None = None
    """Null takes the tokenizer's size."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary position embedding."""
    norm_epsilon: Positive = 1e-5
    """Added to the mean square in RMSNorm."""
    sliding_window: Count | None = None
    """The most tokens that one attends to, itself included. Null: all before it in its document."""
    parallel_block: bool = False
    """Attention and the feed-forward read the same input through one norm, as in PaLM."""
    tied_embeddings: bool = False
    """One matrix embeds the tokens and scores them."""
    experts: Annotated[Whole, Field(ge=2, le=MOST_EXPERTS)] | None = None
    """Makes each feed-forward a [mixture](models.md#mixture-of-experts) of this many. Null: dense."""
    experts_per_token: Annotated[Count, Field(le=MOST_EXPERTS_PER_TOKEN)] = 2
    """How many the router chooses."""
    shared_experts: Annotated[Whole, Field(ge=0)] = 0
    """Further experts, which every token goes through."""
    normalize_gates: bool = True
    """Scale the chosen experts' probabilities to sum to 1. A single one is never scaled."""
    capacity_factor: Positive | None = None
    """An expert drops what exceeds this multiple of an even share of a device's tokens. Null: drops none."""
    balance_loss: Annotated[Number, Field(ge=0)] = 0.01
    """Weight of the loss that evens out the experts' loads."""
    router_z_loss: Annotated[Number, Field(ge=0)] = 0.001
    """Weight of the loss that keeps the router's logits small."""
    attention: Kernel = "auto"
    """The attention [kernel](models.md#kernels). `auto` is `pallas` on a TPU, and `reference` elsewhere."""
    grouped_matmul: Kernel = "auto"
    """The experts' kernel, chosen in the same way."""
    remat: Remat = "full"
    """How much the backward pass [recomputes](planning.md#remat), from the least to the most."""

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
                    f"Give the sizes, or one of: {', '.join(PRESETS)}.",
                )
            return {"kv_heads": given["heads"], **given}
        if str(preset) not in PRESETS:
            raise InvalidValue(
                "preset", f"unknown preset '{preset}'", suggest(str(preset), PRESETS, "presets")
            )
        return {**PRESETS[preset], **given}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.dim % (2 * self.heads):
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

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    def kernel_names(self, platform: str) -> dict[str, str]:
        """`pallas` or `reference`, for each kernel that the model has."""
        wanted = {"attention": self.attention} | (
            {"grouped_matmul": self.grouped_matmul} if self.experts else {}
        )
        usual = "pallas" if platform == "tpu" else "reference"
        return {job: usual if name == "auto" else name for job, name in wanted.items()}


class Train(Section):
    steps: Count = 1000
    """Optimizer steps."""
    batch_size: Count = 64
    """Rows in one step, over the whole pod."""
    accumulation: Count = 1
    """Parts that a batch is computed in, one after another. It saves memory and keeps the result."""
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    """The type of activations and products. Weights and optimizer state are always float32."""
    seed: Annotated[Whole, Field(ge=0)] = 0
    """Seeds the weights and the order of the data."""


class Optimizer(Section):
    name: Literal["adamw", "adafactor"] = "adamw"
    """Adafactor keeps no momentum and factors the second moments, so it needs far less memory."""
    learning_rate: Positive = 3e-4
    """The peak, reached at the end of the warm-up."""
    warmup_steps: Annotated[Whole, Field(ge=0)] = 100
    """Steps of linear warm-up. A cosine decay follows until `train.steps`."""
    final_fraction: Annotated[Number, Field(ge=0, le=1)] = 0.1
    """The last step's learning rate, as a share of the peak."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.1
    """Decoupled, and scaled by the learning rate. Norm scales are not decayed."""
    clip_norm: Positive | None = 1.0
    """The largest global gradient norm. Null does not clip."""
    beta1: Fraction = 0.9
    """AdamW's decay of the first moment."""
    beta2: Fraction = 0.95
    """AdamW's decay of the second moment."""
    epsilon: Positive = 1e-8
    """Added to AdamW's denominator."""


class Mesh(Section):
    data: Whole = 1
    """Replicas of the weights, each with its own rows. One axis may be -1: all remaining devices."""
    fsdp: Whole = -1
    """Devices that split the rows, the weights and the optimizer state. 1 if another axis is -1."""
    expert: Whole = 1
    """Devices that hold different experts, and exchange tokens. For all else they act like `fsdp`."""
    context: Whole = 1
    """Devices that split each row's length, the weights and the optimizer state."""
    tensor: Whole = 1
    """Devices that split the heads, the feed-forward and the vocabulary, and share rows."""

    @model_validator(mode="before")
    @classmethod
    def _yield_the_rest(cls, given: Any) -> Any:
        return {"fsdp": 1, **given} if isinstance(given, dict) and -1 in given.values() else given

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = self.model_dump()
        for axis, size in sizes.items():
            if size < 1 and size != -1:
                raise InvalidValue(axis, f"should be a positive size or -1, not {size}")
        if list(sizes.values()).count(-1) > 1:
            raise InvalidValue("", "only one axis can be -1")
        return self


class Checkpoint(Section):
    dir: Name | None = None
    """A bucket or a folder that all workers share; a run writes to `DIR/RUN`. Null: the pod's storage."""
    every: Count = 1000
    """Steps between saves. The last step, and a stop, always save."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""


class Recipe(Section):
    task: Literal["pretrain"] = "pretrain"
    """The objective: next-token prediction."""
    accelerator: str | None = None
    """What the recipe is sized for, such as `v3-128`. Launch says so if no section suits the pod."""
    tokenizer: Name = "bytes"
    """`bytes`, a Hub id, a `tokenizer.json`, a SentencePiece `.model`, or a folder that holds one."""
    model: Model
    """The decoder."""
    data: Data
    """The input."""
    train: Train = Train()
    """Length, batch and precision."""
    optimizer: Optimizer = Optimizer()
    """The update rule and its schedule."""
    mesh: Mesh | None = None
    """`auto` (or null) lets podctl [choose the axes](recipes.md#the-mesh)."""
    checkpoint: Checkpoint = Checkpoint()
    """Where and how often to save."""

    @field_validator("accelerator")
    @classmethod
    def _check_accelerator(cls, name: str | None) -> str | None:
        try:
            return name and parse_accelerator(name).name
        except RequestError as error:
            raise InvalidValue("", error.message.rstrip("."), error.hint) from None

    @field_validator("mesh", mode="before")
    @classmethod
    def _auto_is_null(cls, mesh: Any) -> Any:
        if isinstance(mesh, str) and mesh != "auto":
            raise InvalidValue("", f"should be auto or a mapping of axes, not '{mesh}'")
        return None if mesh == "auto" else mesh

    @model_validator(mode="after")
    def _check_lanes(self) -> Self:
        rows, lanes = self.train.batch_size, self.lanes
        if rows % lanes:
            raise InvalidValue(
                "train.batch_size",
                f"{rows} is not a multiple of data.lanes ({lanes})",
                f"Try --set train.batch_size={lanes * (rows // lanes + 1)}",
            )
        return self

    @property
    def lanes(self) -> int:
        # The default ignores the pod, so that batches are the same on every pod.
        divisors = (n for n in range(MOST_DEFAULT_LANES, 0, -1) if self.train.batch_size % n == 0)
        return self.data.lanes or next(divisors)

    @property
    def sources_by_key(self) -> dict[KeyPath, Source]:
        """Every source, the held-out ones too."""
        held_out = (self.data.held_out and self.data.held_out.sources) or []
        return {
            **{("data", "sources", index): source for index, source in enumerate(self.data.sources)},
            **{("data", "held_out", "sources", index): source for index, source in enumerate(held_out)},
        }

    @property
    def uses_builtin(self) -> bool:
        return any(source.builtin for source in self.sources_by_key.values())

    def to_settings(self) -> dict[str, Any]:
        """Every key with its value, so that a stored recipe never depends on a later default."""
        settings = self.model_dump(mode="json")
        settings["data"]["lanes"] = self.lanes
        return settings
