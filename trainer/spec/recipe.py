"""The recipe's schema. `docs/recipe-reference.md` is generated from the descriptions here."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.spec.accelerators import parse_accelerator
from trainer.spec.data import Data, Source
from trainer.spec.errors import RequestError
from trainer.spec.evaluation import Eval
from trainer.spec.model import Model
from trainer.spec.post_training import PAIR_TASKS, ROLLOUT_TASKS, Dpo, Lora, Rl, Task
from trainer.spec.section import Count, Fraction, InvalidValue, Name, Number, Positive, Section, Whole
from trainer.spec.yaml_file import KeyPath

MOST_DEFAULT_LANES = 64


class Train(Section):
    steps: Count = 1000
    """Optimizer steps."""
    batch_size: Count = 64
    """Rows in one step, over the whole pod. For `ppo` and `grpo`, prompts."""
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
    """Decoupled, and scaled by the learning rate. Norm scales and biases are not decayed."""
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
    every: Count | None = 1000
    """Steps between saves. The last step, a stop and SIGTERM always save."""
    every_minutes: Positive | None = None
    """Also save once this long has passed since the last save."""
    keep: Count = 3
    """How many of the newest checkpoints stay. An old one goes only once a new one is complete."""
    keep_every: Count | None = None
    """Milestones: steps that are a multiple of this are saved, and stay for good."""

    def is_due_at(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self.every, self.keep_every))


class WeightsAndBiases(Section):
    project: Name
    """Its key comes from `$WANDB_API_KEY`."""
    entity: Name | None = None
    """A team. Null: the key's default."""


class Tracking(Section):
    tensorboard: bool = True
    """Write TensorBoard's files to `DIR/RUN/tensorboard`."""
    wandb: WeightsAndBiases | None = None
    """Send the metrics to Weights & Biases."""


class Recipe(Section):
    task: Task = "pretrain"
    """The objective: next-token prediction, or one of [post-training](post-training.md)."""
    accelerator: str | None = None
    """What the recipe is sized for, such as `v3-128`. Launch says so if no section suits the pod."""
    tokenizer: Name = "bytes"
    """`bytes`, a Hub id, a `tokenizer.json`, a SentencePiece `.model` or a folder. `model.from` has one."""
    chat_template: Name | None = None
    """A Jinja file, or `plain`, in place of [the tokenizer's own](post-training.md#chat-templates)."""
    model: Model
    """The decoder."""
    lora: Lora | None = None
    """Train [small adapters](weights.md#lora), and leave the weights as they are. `{}` takes the defaults."""
    data: Data
    """The input."""
    dpo: Dpo = Dpo()
    """Read only by that task."""
    rl: Rl = Rl()
    """Read only by `ppo` and `grpo`."""
    train: Train = Train()
    """Length, batch and precision."""
    optimizer: Optimizer = Optimizer()
    """The update rule and its schedule."""
    mesh: Mesh | None = None
    """`auto` (or null) lets podctl [choose the axes](recipes.md#the-mesh)."""
    checkpoint: Checkpoint = Checkpoint()
    """Where and how often to save."""
    eval: Eval | None = None
    """[Benchmark scores](evaluation.md#during-training) during training. They change no loss."""
    tracking: Tracking = Tracking()
    """Where else the metrics go, when podctl runs the trainer."""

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

    @model_validator(mode="after")
    def _check_rollouts(self) -> Self:
        rl = self.rl
        if not self.has_rollouts:
            return self
        if not (rl.reward_function or rl.reward_model):
            hint = "Give rl.reward_function: FILE.py:FUNCTION, or rl.reward_model: {from: run:NAME}."
            raise InvalidValue("task", f"{self.task} needs a reward", hint)
        if rl.reward_model and not rl.reward_model.origin:
            raise InvalidValue("rl.reward_model", "has no weights", "Give it `from: run:NAME`.")
        if rl.max_new_tokens >= self.data.sequence_length:
            room = f"leaves no room for a prompt in data.sequence_length ({self.data.sequence_length})"
            raise InvalidValue("rl.max_new_tokens", f"{rl.max_new_tokens} {room}")
        if self.task == "grpo" and self.group_size < 2:
            raise InvalidValue("rl.group_size", "should be at least 2, since grpo compares within a group")
        return self

    @model_validator(mode="after")
    def _check_eval(self) -> Self:
        if self.eval and self.task == "reward":
            raise InvalidValue("eval", "a reward model gives no tokens to score", "Use --set eval=null")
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
    def has_rollouts(self) -> bool:
        return self.task in ROLLOUT_TASKS

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the model with what it was at the start."""
        return self.task == "dpo" or self.has_rollouts

    @property
    def reward_model(self) -> Model | None:
        return self.rl.reward_model if self.has_rollouts else None

    @property
    def reward_function(self) -> str | None:
        return self.rl.reward_function if self.has_rollouts else None

    @property
    def group_size(self) -> int:
        """The rows that the step works on for each row of the batch."""
        return (self.rl.group_size or (8 if self.task == "grpo" else 1)) if self.has_rollouts else 1

    @property
    def row_length(self) -> int:
        """Of a row that the step works on."""
        return self.data.sequence_length * (2 if self.task in PAIR_TASKS else 1)

    @property
    def input_length(self) -> int:
        """Of a row as the input gives it, before any completion."""
        return self.row_length - (self.rl.max_new_tokens if self.has_rollouts else 0)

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
