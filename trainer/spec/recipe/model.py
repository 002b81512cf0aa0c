"""The `model` section of a recipe."""

import enum
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from trainer.spec.errors import suggest
from trainer.spec.families import FAMILIES, PRESETS
from trainer.spec.families.family import SIZE_KEYS, is_every_nth
from trainer.spec.recipe.section import Count, InvalidValue, Name, Number, OnlyIf, Positive, Section, Whole
from trainer.spec.recipe.user_code import ClassName, Options, check_has_code

MAX_EXPERTS = 4096
MAX_EXPERTS_PER_TOKEN = 64

Kernel = Literal["auto", "pallas", "reference"]
Remat = Literal["none", "dots", "gate", "qkv", "attention", "full"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
FamilyName: Any = Literal[tuple(FAMILIES)]

_LLAMA3 = OnlyIf("`type` is llama3", lambda scaling, _: scaling.type == "llama3")
_EXPERTS = OnlyIf("the model has `experts`", lambda model, _: model.experts)
_SEVERAL = OnlyIf("`experts_per_token` is more than 1", lambda model, _: model.experts_per_token > 1)
# A preset acts only through the keys that it fills in, so its name never counts as an effect.
_FILLS = OnlyIf("the recipe leaves out some key that it fills in", lambda *_: False)


class Changes(enum.Enum):
    """Every field of `Model` is annotated with one of these. The rules for changing it follow from that."""

    SOURCE = enum.auto()
    """The key only says where the first weights or the other keys come from."""
    SHAPES = enum.auto()
    """It decides the weights' shapes or meaning, so it must be that of `model.from`."""
    ARITHMETIC = enum.auto()
    """It changes the logits, so a resume must keep it and an export must express it, as with `SHAPES`."""
    RUN = enum.auto()
    """It changes only how the model is trained or labelled, so even a resume may change it."""


class RopeScaling(Section):
    type: Literal["linear", "llama3"]
    """`linear` divides every frequency by `factor`. `llama3` divides only the low frequencies."""
    factor: Positive
    """The number by which frequencies are divided."""
    low_freq_factor: Annotated[Positive, _LLAMA3] = 1.0
    """A frequency with fewer turns than this in the original context length is scaled in full."""
    high_freq_factor: Annotated[Positive, _LLAMA3] = 4.0
    """A frequency with more turns than this in the original context length is not scaled."""
    original_max_position_embeddings: Annotated[Count, _LLAMA3] = 8192
    """The context length that the model had before scaling."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise InvalidValue("high_freq_factor", "should be greater than low_freq_factor")
        return self


class Rope(NamedTuple):
    theta: float
    scaling: RopeScaling | None


class Model(Section):
    origin: Annotated[Name | None, Changes.SOURCE] = Field(None, alias="from")
    """The weights to start from: a Hub id, a folder or `run:NAME`. They also supply the architecture, the
    tokenizer and the chat template.

    Only weights are loaded. Unlike in a resume, the optimizer, the schedule and the data start afresh.

    - `OWNER/NAME` or `OWNER/NAME@REVISION` is a model on the Hub, whose commit the run pins. A gated model
      needs `HF_TOKEN` where you run podctl.
    - A folder, on a disk or in `gs://`, holds a transformers model, a PEFT adapter, a run or one checkpoint.
      `launch` sends safetensors of up to 256 MiB. Anything else must be reachable from every worker.
    - `run:NAME` or `run:NAME@STEP` is a run's newest checkpoint, or that step's, with any LoRA merged. If the
      run is still going, name a step, or launch with `--queue` on its pod to start from its end.

    You may change keys such as `rope_theta` or `remat`, but not a size of the weights. Setting `model.from`
    on top of a recipe that had none drops that recipe's `model.preset` and `tokenizer`. For a published MoE,
    `balance_loss` defaults to its config's `router_aux_loss_coef`, and `router_z_loss` to 0.

    **Refused.** Anything that podctl would compute differently from transformers is refused by name before
    step 1. That includes YaRN, `attention_bias`, `mlp_bias`, soft-capping, Qwen's window or experts in only
    some layers, a gated shared expert, and quantized weights. Missing, extra or misshapen tensors are refused
    too, as are weights that exist only as a pickle. There are three exceptions: Gemma 3's vision tensors and
    stored RoPE frequencies are ignored, a missing reward or value head starts afresh, and so do the extra
    weights of your own `layer`. If a config says that the embeddings are tied but the stored head differs,
    podctl keeps that head, as transformers does.

    **PEFT adapters.** A LoRA adapter is merged into its base as it is read. The base is `model.base`, or else
    a model in the same folder (but not on the Hub), or else `base_model_name_or_path`. podctl supports
    `use_rslora`, `use_dora`, `rank_pattern`, `alpha_pattern`, `modules_to_save`, and adapted or resized
    embeddings. For any other feature, such as PiSSA, merge the adapter with peft's `merge_and_unload` first.

    **New tokens.** If `tokenizer` has tokens from `add_tokens` or `add_special_tokens` that the model lacks,
    the embedding and the head grow, and each new row starts as the mean of the old ones. With `lora` this is
    refused, because those rows would stay untrained. Extra ordinary tokens, as in another model's tokenizer,
    are always refused.
    """
    base: Annotated[Name | None, Changes.SOURCE] = None
    """The base model of a PEFT adapter in `from`. Null uses the one that the adapter names."""
    preset: Annotated[str | None, _FILLS, Changes.SOURCE] = None
    """A [named model](#presets), which fills in the five sizes below and some options. Keys that you give
    win.
    """
    dim: Annotated[Count, Changes.SHAPES]
    """The width of the residual stream (`hidden_size` in transformers)."""
    layers: Annotated[Count, Changes.SHAPES]
    """The number of decoder layers."""
    heads: Annotated[Count, Changes.SHAPES]
    """The number of query heads."""
    kv_heads: Annotated[Count, Changes.SHAPES]
    """The number of key and value heads, which must divide `heads`. Without a preset, it defaults to
    `heads`.
    """
    ffn_dim: Annotated[Count, Changes.SHAPES]
    """The hidden width of the feed-forward block, or of each expert (`intermediate_size`)."""
    activation: Annotated[Activation, Changes.ARITHMETIC] = "silu"
    """The activation of the feed-forward gate. `silu` gives SwiGLU, `gelu` and `gelu_tanh` give GeGLU, and
    `relu2` is a squared ReLU.
    """
    given_head_dim: Annotated[Count | None, Changes.SHAPES] = Field(None, alias="head_dim")
    """The width of an attention head, which must be even. Null means `dim / heads`."""
    vocab_size: Annotated[Count | None, Changes.SHAPES] = None
    """The number of rows in the embedding. Null takes the tokenizer's size."""
    rope_theta: Annotated[Positive, Changes.ARITHMETIC] = 10_000.0
    """The base of the rotary position embedding (RoPE)."""
    rope_scaling: Annotated[RopeScaling | None, Changes.ARITHMETIC] = None
    """Scale RoPE's frequencies, to extend the context length."""
    nope_every: Annotated[Count | None, Changes.ARITHMETIC] = None
    """Leave RoPE out of every nth layer (NoPE), as SmolLM3 does with 4. With 1, no layer has it."""
    qkv_bias: Annotated[bool, Changes.SHAPES] = False
    """Add biases to the query, key and value projections, as Qwen 2 does."""
    qk_norm: Annotated[bool, Changes.SHAPES] = False
    """Apply RMSNorm to each head's queries and keys, as Qwen 3 does."""
    attention_scale: Annotated[Positive | None, Changes.ARITHMETIC] = None
    """The factor on the attention scores. Null means `1 / sqrt(head_dim)`."""
    family: Annotated[FamilyName | None, Changes.RUN] = None
    """The `model_type` that an export gets. Null picks the simplest one that computes the same model."""
    max_length: Annotated[Count | None, Changes.RUN] = None
    """The `max_position_embeddings` that an export gets. Null uses `data.sequence_length`, or the length of
    `from` if that is longer.
    """
    norm_epsilon: Annotated[Positive, Changes.ARITHMETIC] = 1e-5
    """The epsilon that RMSNorm adds to the mean square."""
    post_norms: Annotated[bool, Changes.SHAPES] = False
    """Also apply RMSNorm to the outputs of attention and of the feed-forward block, as Gemma does."""
    reordered_norms: Annotated[bool, Changes.SHAPES] = False
    """Place the norms as OLMo 2 does: on the outputs of attention and of the feed-forward block, in place of
    their inputs. `qk_norm` then covers all heads at once.
    """
    zero_centered_norms: Annotated[bool, Changes.SHAPES] = False
    """Make RMSNorm multiply by 1 plus its weight, which starts at 0, as Gemma does."""
    scale_embeddings: Annotated[bool, Changes.ARITHMETIC] = False
    """Multiply the token embeddings by `sqrt(dim)`, as Gemma does."""
    sliding_window: Annotated[Count | None, Changes.ARITHMETIC] = None
    """The most tokens that a token attends to, itself included. Null attends to the whole document so far."""
    global_every: Annotated[Count | None, Changes.ARITHMETIC] = None
    """Exempt every nth layer from `sliding_window`. With 6, five local layers precede each global one."""
    local_rope_theta: Annotated[Positive | None, Changes.ARITHMETIC] = None
    """A separate RoPE base for the local layers of `global_every`. `rope_scaling` does not apply to it."""
    parallel_block: Annotated[bool, Changes.SHAPES] = False
    """Run attention and the feed-forward block side by side, after one shared norm, as PaLM does."""
    tied_embeddings: Annotated[bool, Changes.SHAPES] = False
    """Use one matrix for both the input embedding and the output head."""
    experts: Annotated[Annotated[Whole, Field(ge=2, le=MAX_EXPERTS)] | None, Changes.SHAPES] = None
    """Make each feed-forward block a mixture of this many experts. Null gives a dense model.

    Two auxiliary losses are then minimized too, each averaged over tokens and layers. `podctl metrics` shows
    them, and the reported `loss` does not include them.

    - The balance loss is the number of experts, times the sum over experts of the expert's share of a row's
      choices times its mean probability in that row. It is 1 when loads are even. Because it is taken for
      each row, neither the mesh nor accumulation changes it.
    - The router's z-loss is the squared log-sum-exp of a token's router logits.
    """
    experts_per_token: Annotated[Count, Field(le=MAX_EXPERTS_PER_TOKEN), _EXPERTS, Changes.ARITHMETIC] = 2
    """How many experts the router chooses for each token."""
    shared_experts: Annotated[Whole, Field(ge=0), Changes.SHAPES] = 0
    """The number of additional experts that every token goes through."""
    normalize_gates: Annotated[bool, _EXPERTS, _SEVERAL, Changes.ARITHMETIC] = True
    """Scale the probabilities of a token's chosen experts so that they sum to 1."""
    capacity_factor: Annotated[Positive | None, Changes.RUN] = None
    """Limit each expert to this multiple of an even share of a device's tokens. Null never drops a token.

    First choices are served before second ones. Which tokens are dropped depends on the mesh, on
    `train.accumulation` and on the other rows, so `auto` neither accumulates nor splits a row. Without a
    limit, uneven routing costs time but no memory.
    """
    balance_loss: Annotated[Number, Field(ge=0), _EXPERTS, Changes.RUN] = 0.01
    """The weight of the auxiliary loss that evens out the experts' loads."""
    router_z_loss: Annotated[Number, Field(ge=0), _EXPERTS, Changes.RUN] = 0.001
    """The weight of the auxiliary loss that keeps the router's logits small."""
    attention: Annotated[Kernel, Changes.RUN] = "auto"
    """The attention kernel. `auto` means `pallas` on a TPU, and `reference` elsewhere.

    `pallas` is podctl's flash attention. Off a TPU it runs in Pallas's slow interpreter. `reference` is plain
    `jax.numpy`, and its memory grows with the square of the row's length. A run never swaps one for the
    other.

    Before step 1, each worker compares each Pallas kernel with the reference on a few heads of one row,
    gradients included. `eval`, `generate` and a run's own `eval` do so for each shape that they compile. If
    the error exceeds 2%, or a program fails to compile, all workers fall back to the `released` block sizes
    and print a warning. If those fail too, the run ends. You can then resume it with
    `--set model.attention=reference`.

    To choose the block sizes yourself, as you must if the compiler kills the process, pass
    `--env PODCTL_KERNEL_SIZES=VALUE`. Sizes change only a loss's last digits, so a resume may use other ones.

    - `default` takes sizes that were calculated for the TPU generation. No TPU compiler has seen them.
    - `released` takes `attention=512,backward=split,matmul=0`. A TPU compiler accepted these blocks in an
      earlier version of the kernels. Attention then takes a grid step for each block, and masks them all.
    - `attention=1024,backward=fused,matmul=48` gives attention's largest block, its backward pass (`fused` or
      `split`), and the MiB of VMEM for the grouped matmul's blocks (0 for the released ones).
      `podctl bench --tune` searches for these.

    Attention's block is the square of scores that it computes or skips at once: a power of two from 128 to
    2048, or `auto`. That takes 256, or 512 if rows and windows have at least 4,096 tokens and VMEM has room.
    """
    grouped_matmul: Annotated[Kernel, _EXPERTS, Changes.RUN] = "auto"
    """The kernel for the experts' matrix products. It is chosen and checked as `attention` is."""
    exchange: Annotated[Literal["auto", "padded"], _EXPERTS, Changes.RUN] = "auto"
    """How tokens travel to their experts when `mesh.expert` is above 1. Both ways give the same results.

    `auto` uses a ragged all-to-all on TPU v4 and later, which sends only the rows in use. It is checked on
    the real devices before a run uses it. `padded` repeats an all-to-all of a fixed size until all rows have
    arrived, which is what `auto` does on other hardware.
    """
    given_remat: Annotated[Literal["auto", Remat], Changes.RUN] = Field("auto", alias="remat")
    """Gradient checkpointing: how much of each layer the backward pass recomputes, to save memory. `auto`
    recomputes as little as the memory allows.

    | Value | A layer keeps | It recomputes |
    |---|---|---|
    | `none` | Everything | Nothing |
    | `dots` | The results of its matrix products and of attention | Norms and activations |
    | `gate` | The same as `qkv`, and the feed-forward gate | The up projection |
    | `qkv` | The same as `attention`, and the results of its four projections | The feed-forward block |
    | `attention` | Its input, and the result of attention | Its matrix products |
    | `full` | Only its input | Everything |

    On a TPU, `auto` is chosen together with an automatic `mesh` and `train.accumulation`. Of the
    combinations whose estimated memory leaves 13% of a device free, podctl takes the one with the best time
    bound. If none does, it takes the one that needs the least memory. `podctl plan` shows the choice, and the
    run prints it. If a program then fails to compile for lack of memory, all workers take the next policy in
    the table, and after `full` more accumulation. They print a warning, and never change a key that you gave.

    On CPUs and GPUs, `auto` takes the first policy that keeps at most 256 MiB a device more than `full` does.
    It never takes `none` for your own `layer`, whose activations podctl cannot estimate.

    A resume or a branch keeps the policy, mesh and accumulation of its checkpoint. It chooses again on
    another kind or size of pod, or if you change one of the three, the batch, the precision or `attention`.
    """
    layer: Annotated[ClassName | None, Changes.ARITHMETIC] = None
    """`file.py:Class`, [your own decoder layer](../own-code.md) in place of the built-in one."""
    layer_every: Annotated[Count | None, Changes.ARITHMETIC] = None
    """Use `layer` only for every nth layer, and the built-in one for the others. This makes a hybrid."""
    options: Annotated[Options, Changes.ARITHMETIC] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for the class in `layer`."""

    def __hash__(self) -> int:
        """Flax hashes a module's attributes, and `options` is a dict."""
        return hash(self.model_dump_json())

    @model_validator(mode="before")
    @classmethod
    def _fill_sizes(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        keys = {key: value for key, value in keys.items() if value is not None or key not in SIZE_KEYS}
        preset = keys.get("preset")
        if preset is None:
            if missing := [key for key in SIZE_KEYS if key not in keys and key != "kv_heads"]:
                raise InvalidValue(
                    "preset",
                    f"missing, and so are the sizes {', '.join(missing)}",
                    f"Give model.from, or the sizes, or one of: {', '.join(PRESETS)}.",
                )
            return {"kv_heads": keys["heads"], **keys}
        if str(preset) not in PRESETS:
            raise InvalidValue(
                "preset", f"unknown preset '{preset}'", suggest(str(preset), PRESETS, "presets")
            )
        return {**PRESETS[preset], **keys}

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
        if self.layer_every and self.layer_every > self.layers:
            raise InvalidValue("layer_every", f"{self.layer_every} is more than model.layers ({self.layers})")
        needs = {"global_every": "sliding_window", "local_rope_theta": "global_every", "layer_every": "layer"}
        for key, needed in needs.items():
            if getattr(self, key) and not getattr(self, needed):
                raise InvalidValue(
                    key, f"means nothing without model.{needed}", "Set that, or set this to null."
                )
        return self

    @property
    def head_dim(self) -> int:
        return self.given_head_dim or self.dim // self.heads

    @property
    def remat(self) -> Remat:
        """The policy. Where there is no train step to choose one for, `auto` takes the least memory."""
        return "full" if self.given_remat == "auto" else self.given_remat

    @property
    def has_post_norms(self) -> bool:
        return self.post_norms or self.reordered_norms

    @classmethod
    def keys_that_change(cls, *changes: Changes) -> list[str]:
        fields = cls.fields_by_key().items()
        return [key for key, field in fields if any(change in field.metadata for change in changes)]

    def layer_at(self, layer: int) -> Self:
        """Return the settings from which a layer is built. Layers with equal settings can share a scan."""
        if self.layer_every and not is_every_nth(layer, self.layer_every):
            return self.model_copy(update={"layer": None})
        return self

    @property
    def windows(self) -> list[int | None]:
        """The distinct sliding windows of the layers."""
        return list(dict.fromkeys(map(self.window_at, range(self.layers))))

    def window_at(self, layer: int) -> int | None:
        """Return the sliding window of the layer that has this number, counting from 0."""
        return None if is_every_nth(layer, self.global_every) else self.sliding_window

    def rope_at(self, layer: int) -> Rope | None:
        if is_every_nth(layer, self.nope_every):
            return None
        if self.local_rope_theta and self.window_at(layer):
            return Rope(self.local_rope_theta, None)
        return Rope(self.rope_theta, self.rope_scaling)

    def differences_from(self, other: "Model") -> list[str]:
        """List the keys for which the two models would compute different logits from the same weights."""
        ours, theirs = self._arithmetic(), other._arithmetic()
        return [f"model.{key}" for key in ours if ours[key] != theirs[key]]

    def _arithmetic(self) -> dict[str, Any]:
        """Return the keys that decide the logits, normalized so that equivalent settings compare equal."""
        settings = self.model_dump()
        keys = {key: settings[key] for key in self.keys_that_change(Changes.SHAPES, Changes.ARITHMETIC)}
        windows = [self.window_at(layer) for layer in range(self.layers)]
        ropes = [self.rope_at(layer) for layer in range(self.layers)]
        return keys | {
            "vocab_size": None,  # It belongs to the weights, and a recipe may leave it out.
            "head_dim": self.head_dim,
            "post_norms": self.has_post_norms,
            "attention_scale": f"{self.attention_scale or self.head_dim**-0.5:.9g}",
            "experts_per_token": self.experts_per_token if self.experts else None,
            "normalize_gates": self.experts and self.experts_per_token > 1 and self.normalize_gates,
            # These matter only through what they give each layer.
            "sliding_window": windows,
            "rope_theta": [rope.theta if rope else None for rope in ropes],
            "rope_scaling": [rope.scaling if rope else None for rope in ropes],
            "global_every": None,
            "nope_every": None,
            "local_rope_theta": None,
        }

    def settled_as(self, saved: "Model") -> Self:
        """Copy from `saved` the keys that the trainer worked out from the weights and the tokenizer."""
        if self.origin:
            return self.model_copy(update=saved.model_dump(include={"vocab_size", "tied_embeddings"}))
        return self.model_copy(update={"vocab_size": self.vocab_size or saved.vocab_size})

    def for_inference(self) -> Self:
        """Turn off remat, and the capacity limit, with which a token's result would depend on the batch."""
        return self.model_copy(update={"capacity_factor": None, "remat": "none"})

    def kernel_names(self, platform: str) -> dict[str, str]:
        """Map each kernel that the model has to `pallas` or `reference`."""
        choices = {"attention": self.attention}
        if self.experts:
            choices["grouped_matmul"] = self.grouped_matmul
        default = "pallas" if platform == "tpu" else "reference"
        return {kernel: default if name == "auto" else name for kernel, name in choices.items()}
