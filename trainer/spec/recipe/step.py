"""The part of a recipe that the train step depends on."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.spec.recipe.data import Rows
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.post_training import Dpo, Lora, Rl
from trainer.spec.recipe.section import (
    Count,
    Fraction,
    InvalidValue,
    Number,
    OnlyIf,
    Positive,
    Section,
    Whole,
    only_for,
)
from trainer.spec.recipe.user_code import FunctionName, Options, check_has_code
from trainer.spec.recipe.yaml_file import KeyPath
from trainer.spec.tasks import FROZEN_MODELS, ROLLOUT_TASKS, TASKS, Task, TaskTraits

MAX_DEFAULT_LANES = 64
SCHEDULE_KEYS = (
    *("learning_rate", "warmup_steps", "max_warmup_steps", "schedule"),
    *("decay_steps", "decay_type", "final_fraction"),
)

_WSD = OnlyIf("`optimizer.schedule` is wsd", lambda opt, _: opt.schedule == "wsd")
_DECAYS = OnlyIf(
    "the schedule decays",
    lambda opt, _: opt.schedule != "constant" and (opt.schedule, opt.decay_steps) != ("wsd", 0),
)
_FITS = OnlyIf("it fits in `train.steps`", lambda opt, recipe: (opt.warmup_steps or 0) <= recipe.train.steps)
_DEFAULT_WARMUP = OnlyIf("`optimizer.warmup_steps` is null", lambda opt, _: opt.warmup_steps is None)
_ADAM = OnlyIf("`optimizer.name` is not adafactor", lambda opt, _: opt.name != "adafactor")
# A factory is given the whole section, and may read any key of it.
_MUON = OnlyIf("the optimizer is Muon or your own", lambda opt, _: opt.name == "muon" or opt.factory)


class Spikes(Section):
    deviations: Positive = 6.0
    """How many standard deviations above the recent mean make a spike."""
    window: Annotated[Whole, Field(ge=4, le=10_000)] = 128
    """How many recent steps the mean covers. Until half as many have run, only infinity and NaN are
    skipped.
    """


class Train(Section):
    steps: Count = 1000
    """The number of steps to train. If the data ends first, the run and its schedule end there."""
    batch_size: Count = 64
    """The rows in one step, over the whole pod. For `ppo` and `grpo` it counts prompts. It must be a multiple
    of `data.lanes`, which a resume keeps.
    """
    given_accumulation: Count | None = Field(default=None, alias="accumulation")
    """Split each step's batch into this many microbatches. This saves memory, and does not enlarge the
    batch. `auto`, or null, accumulates on a TPU where that is cheaper than [recomputing](#modelremat).

    `auto` means 1 on CPUs and GPUs. It also means 1 with `model.capacity_factor` or your own `loss`, whose
    results may depend on which rows share a microbatch.
    """
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    """The type of activations, matrix products and frozen weights. Trained weights and optimizer state are
    always float32.
    """
    seed: Annotated[Whole, Field(ge=0)] = 0
    """The seed of the initial weights and of the data's order. When `model.from` is a run, the default is
    derived from that run's seed, so that the data comes in a new order.
    """
    z_loss: Annotated[Number, Field(ge=0)] = 0.0
    """The weight of a loss that keeps the logits small: their squared log-sum-exp. PaLM used 1e-4. The
    reported `loss` does not include it.
    """
    skip_spikes: Spikes | None = None
    """Skip any step whose loss or gradient norm spikes, or is not finite. `true` takes the defaults.

    A skipped step changes neither the weights nor the optimizer state. Its batch is used up, the schedule
    moves on, and the metric `skipped_steps` counts it. After 8 skips in a row the mean starts to follow the
    new level, so a lasting rise is soon trained on. 100 skips in a row end the run as diverged.

    Every checkpoint stores the recent history, even with skipping off. So a resume can turn it on at once.
    """
    loss: FunctionName | None = None
    """`file.py:function`, which adds [a loss term and metrics of your own](../own-code.md)."""
    options: Options = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for the function in `loss`."""

    @property
    def accumulation(self) -> int:
        return self.given_accumulation or 1

    @field_validator("given_accumulation", mode="before")
    @classmethod
    def _auto_is_null(cls, count: Any) -> Any:
        return None if count == "auto" else count

    @field_validator("skip_spikes", mode="before")
    @classmethod
    def _accept_bool(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return value

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        check_has_code(self.options, self.loss, "train.loss")
        return self


class Optimizer(Section):
    name: Literal["adamw", "adafactor", "muon"] = "adamw"
    """The optimizer. AdamW keeps two moments for each weight, Muon one for most weights, and Adafactor almost
    none.

    Muon updates every matrix inside the layers, with Nesterov momentum and five Newton-Schulz steps.
    Embeddings, norms, biases and heads get AdamW. Each Muon update is scaled by 0.2 times the square root of
    the matrix's longer side, which gives it the size of AdamW's. So one learning rate and one weight decay
    serve both, and AdamW's values are a good start. This matches `torch.optim.Muon` with
    `adjust_lr_fn="match_rms_adamw"`.
    """
    learning_rate: Positive = 3e-4
    """The peak learning rate, which is reached at the end of the warm-up."""
    warmup_steps: Annotated[Annotated[Whole, Field(ge=0)] | None, _FITS] = None
    """Steps of linear warm-up. Null means a tenth of the run, up to `max_warmup_steps`. A recipe's value that
    exceeds `train.steps` is cut to a tenth of the run.
    """
    max_warmup_steps: Annotated[Count, _DEFAULT_WARMUP] = 100
    """The upper limit of the default warm-up."""
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """How the learning rate changes after the warm-up. `wsd` is warmup-stable-decay.

    | Value | Its equal in transformers |
    |---|---|
    | `cosine` | `get_cosine_with_min_lr_schedule_with_warmup` |
    | `linear` | `get_linear_schedule_with_warmup`, if `final_fraction` is 0 |
    | `wsd` | `get_wsd_schedule`, with `final_fraction` as `min_lr_ratio` |
    | `constant` | `get_constant_schedule_with_warmup` |

    Steps count from 1 here and from 0 there, so the first step already has a rate above 0.

    **If the data ends before `train.steps`,** the trainer finds that step when it starts, and fits the
    schedule to it. A `warmup_steps` or `decay_steps` that would take over half of the shorter run shrinks in
    proportion. Up to 4 million tokens are counted exactly, and more are estimated from samples. The run
    trains on all of its data either way, so an estimated schedule decays to no less than 1% of the peak.

    **If a resume or a branch changes the schedule,** the run's length or its data, the new schedule is scaled
    to continue from the rate that the run had reached:

    - A cosine run that is branched to `wsd` holds its current rate, and then decays.
    - With more `train.steps`, the rate decays more slowly. If it had finished decaying, it stays there.
    - With `warmup_steps` past the current step, the rate rises from where it was to the peak.
    - With `--set optimizer.learning_rate`, even to the same value, nothing is scaled: the rate is that of a
      run which had the new schedule from step 1. The same holds if the rate had decayed to 0.
    """
    decay_steps: Annotated[Annotated[Whole, Field(ge=0)] | None, _WSD] = None
    """How many steps at the end of the run `wsd` decays for. Null means a tenth of the run."""
    decay_type: Annotated[Literal["cosine", "linear", "1-sqrt"], _WSD, _DECAYS] = "cosine"
    """The shape of the decay of `wsd`."""
    final_fraction: Annotated[Number, Field(ge=0, le=1), _DECAYS] = 0.1
    """The learning rate at the last step, as a fraction of the peak."""
    from_current_rate: bool = True
    """Continue a [changed schedule](#optimizerschedule) from the rate that the run had reached. `resume` and
    `branch` set this to false when you give a learning rate.
    """
    weight_decay: Annotated[Number, Field(ge=0)] = 0.1
    """Decoupled weight decay, scaled by the learning rate as in AdamW. Norm scales and biases are exempt."""
    clip_norm: Positive | None = 1.0
    """Clip the gradients to this global norm. Null does not clip."""
    beta1: Annotated[Fraction, _ADAM] = 0.9
    """AdamW's decay rate for the first moment."""
    beta2: Annotated[Fraction, _ADAM] = 0.95
    """AdamW's decay rate for the second moment."""
    epsilon: Annotated[Positive, _ADAM] = 1e-8
    """The epsilon that AdamW adds to its denominator."""
    momentum: Annotated[Fraction, _MUON] = 0.95
    """Muon's momentum. The three keys above then apply to the weights that Muon leaves to AdamW."""
    factory: FunctionName | None = None
    """`file.py:function`, which builds [your own optimizer](../own-code.md) in place of AdamW.

    It is called with this section and `options`, and returns an Optax transformation that gives only the
    direction, as `optax.scale_by_adam` does. podctl clips the gradients before it, and applies weight decay
    and the learning rate after it. All layers are stacked along a first axis, so a layer's matrix has three
    dimensions. State that is nested and shaped like the weights is sharded like them, and any other state is
    replicated.
    """
    options: Options = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for the function in `factory`."""

    @model_validator(mode="after")
    def _check_factory(self) -> Self:
        check_has_code(self.options, self.factory, "optimizer.factory")
        if self.factory and self.name != "adamw":
            raise InvalidValue("name", f"{self.name} cannot go with optimizer.factory", "Remove one of them.")
        return self

    def decay_length(self, steps: int) -> int:
        return steps // 10 if self.decay_steps is None else self.decay_steps


class Mesh(Section):
    data: Whole = 1
    """Data parallelism: the number of replicas of the weights, each with its own rows of the batch."""
    fsdp: Whole = -1
    """Fully sharded data parallelism, which splits the rows, the weights and the optimizer state. The default
    becomes 1 if another axis is -1.
    """
    expert: Whole = 1
    """Expert parallelism, which puts different experts on different devices. For all else it acts as
    `fsdp`.
    """
    context: Whole = 1
    """Context parallelism, which splits each row along its length, and the weights and optimizer state."""
    tensor: Whole = 1
    """Tensor parallelism, which splits the heads, the feed-forward block and the vocabulary."""

    @model_validator(mode="before")
    @classmethod
    def _default_fsdp_to_1(cls, axes: Any) -> Any:
        return {"fsdp": 1, **axes} if isinstance(axes, dict) and -1 in axes.values() else axes

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = self.model_dump()
        for axis, size in sizes.items():
            if size < 1 and size != -1:
                raise InvalidValue(axis, f"should be a positive size or -1, not {size}")
        if list(sizes.values()).count(-1) > 1:
            raise InvalidValue("", "only one axis can be -1")
        return self


class StepSpec(Section):
    """The keys that are needed to compile or estimate the step. They name no data and no storage."""

    task: Task = "pretrain"
    """The training objective: next-token prediction, or a kind of [post-training](../post-training.md)."""
    model: Model
    """The model's architecture, and the weights that it starts from."""
    lora: Lora | None = None
    """Train LoRA adapters, and freeze all other weights but a reward or value head. `{}` takes the defaults.

    The frozen weights also serve as the reference model of `dpo`, `ppo` and `grpo`, which saves a copy. They
    are held in `train.precision` and stored once, so a checkpoint has only the adapters and their optimizer
    state. Adapters are initialized as in peft.
    """
    data: Rows
    dpo: Annotated[Dpo, only_for("dpo")] = Dpo()
    """The settings of the DPO loss."""
    rl: Annotated[Rl, only_for(*ROLLOUT_TASKS)] = Rl()
    """The rewards, sampling and policy loss of reinforcement learning."""
    train: Train = Train()
    """The run's length, batch size and precision."""
    optimizer: Optimizer = Optimizer()
    """The optimizer and its learning rate schedule."""
    mesh: Mesh | None = None
    """How the work is split over the devices. `auto`, or null, lets podctl choose.

    The mesh changes memory and speed, but not the batches or, beyond rounding, the losses. The sizes must
    multiply to the number of devices, and one axis may be -1 to take all that remain. Also:

    - The product of `data`, `fsdp`, `expert` and `train.accumulation` must divide `train.batch_size`.
    - The product of `fsdp`, `expert` and `context` must divide `model.dim`.
    - `expert` must divide `model.experts`.
    - `context` must divide `data.sequence_length`, and must be 1 for `ppo` and `grpo`.
    - `tensor` must divide `model.kv_heads` (or `model.heads`, if `kv_heads` is 1), `model.ffn_dim` and 128.
    - On a pod of several slices, `data` must be a multiple of their number, since only it crosses slices.

    On a TPU, `auto` takes the mesh with the best time bound [that fits](#modelremat), and the simpler of two
    whose bounds are close. It makes no shard of a matrix smaller than a tile of 16 rows. With your own
    `model.layer`, or with `model.capacity_factor`, it leaves `context` and `tensor` at 1.

    On CPUs and GPUs, `auto` shards the weights over as many devices as divide `model.dim`. If the model has
    experts, `expert` gets up to 8 of those, and `fsdp` the others. `data` takes what remains.
    """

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

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        optimizer, steps = self.optimizer, self.train.steps
        decay, warmup = optimizer.decay_length(steps), optimizer.warmup_steps or 0
        if optimizer.schedule == "wsd" and decay and warmup + decay > steps:
            raise InvalidValue(
                "optimizer.decay_steps",
                f"{decay} steps of decay and {warmup} of warm-up do not fit in train.steps ({steps})",
                "Shorten one of them, or train for longer.",
            )
        return self

    @model_validator(mode="after")
    def _check_rollouts(self) -> Self:
        rl = self.rl
        if not self.has_rollouts:
            return self
        if not (rl.reward_function or rl.reward_model):
            hint = "Give rl.reward_function: FILE.py:FUNCTION, or rl.reward_model: {from: run:NAME}."
            raise InvalidValue("task", f"{self.task} needs a reward", hint)
        if rl.max_new_tokens >= self.data.sequence_length:
            room = f"leaves no room for a prompt in data.sequence_length ({self.data.sequence_length})"
            raise InvalidValue("rl.max_new_tokens", f"{rl.max_new_tokens} {room}")
        if self.traits.group_size > 1 and self.group_size < 2:
            raise InvalidValue(
                "rl.group_size", f"should be at least 2, since {self.task} compares within a group"
            )
        return self

    @model_validator(mode="after")
    def _check_frozen_models(self) -> Self:
        for key, model in self.frozen_models_by_key.items():
            if not model.origin:
                raise InvalidValue(dotted(key), "has no weights", "Give it `from: run:NAME`.")
        return self

    @model_validator(mode="after")
    def _check_z_loss(self) -> Self:
        if self.train.z_loss and not self.traits.generates:
            raise InvalidValue("train.z_loss", "a reward model has no logits", "Use --set train.z_loss=0")
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        has_dense_feed_forward = not self.model.experts or self.model.shared_experts
        if self.lora and not has_dense_feed_forward and set(self.lora.targets) <= {"gate", "up", "down"}:
            raise InvalidValue(
                "lora.targets", "names only routed experts", "Add query, key, value or output."
            )
        return self

    @property
    def traits(self) -> TaskTraits:
        return TASKS[self.task]

    @property
    def has_rollouts(self) -> bool:
        return self.traits.has_rollouts

    @property
    def frozen_models(self) -> dict[str, Model]:
        """The models that the step runs and does not train, by their names in `FROZEN_MODELS`."""
        models = {}
        for name in self.traits.frozen:
            key = FROZEN_MODELS[name].key
            if model := getattr(getattr(self, key[0]), key[1]) if key else self.model:
                models[name] = model
        return models

    @property
    def stored_frozen_models(self) -> list[str]:
        """The frozen models that have their own weights. With LoRA, the starting weights need no copy."""
        return [name for name in self.frozen_models if FROZEN_MODELS[name].key or not self.lora]

    @property
    def frozen_models_by_key(self) -> dict[KeyPath, Model]:
        """Each frozen model that the recipe describes under a key of its own."""
        return {key: model for name, model in self.frozen_models.items() if (key := FROZEN_MODELS[name].key)}

    @property
    def models_by_key(self) -> dict[KeyPath, Model]:
        return {("model",): self.model, **self.frozen_models_by_key}

    def with_models(self, models: Mapping[KeyPath, Model]) -> Self:
        recipe = self
        for (section, *keys), model in models.items():
            value = getattr(recipe, str(section)).model_copy(update={keys[0]: model}) if keys else model
            recipe = recipe.model_copy(update={str(section): value})
        return recipe

    @property
    def reward_function(self) -> str | None:
        return self.rl.reward_function if self.has_rollouts else None

    @property
    def own_code(self) -> dict[KeyPath, str]:
        """The user's code that is compiled into the step, by its key."""
        names: dict[KeyPath, str | None] = {
            **{(*key, "layer"): model.layer for key, model in self.models_by_key.items()},
            ("optimizer", "factory"): self.optimizer.factory,
            ("train", "loss"): self.train.loss,
        }
        return {key: name for key, name in names.items() if name}

    @property
    def group_size(self) -> int:
        """The number of rows in the step for each row of the input batch."""
        return (self.rl.group_size or self.traits.group_size) if self.has_rollouts else 1

    @property
    def row_length(self) -> int:
        """The number of tokens in a row inside the step."""
        return self.data.sequence_length * self.traits.texts_per_example

    @property
    def input_length(self) -> int:
        """The number of tokens in a row of the input, which has no completion yet."""
        return self.row_length - (self.rl.max_new_tokens if self.has_rollouts else 0)

    @property
    def lanes(self) -> int:
        # The default ignores the pod, so that batches are the same on every pod.
        divisors = (n for n in range(MAX_DEFAULT_LANES, 0, -1) if self.train.batch_size % n == 0)
        return self.data.lanes or next(divisors)
