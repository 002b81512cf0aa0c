"""The sections of a recipe that only post-training reads."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator

from trainer.spec.recipe.model import Model
from trainer.spec.recipe.section import Count, InvalidValue, Number, OnlyIf, Positive, Section, only_for
from trainer.spec.recipe.user_code import FunctionName

Matrix = Literal["query", "key", "value", "output", "gate", "up", "down"]
_PEFT_NAMES = dict(zip(("q", "k", "v", "o", "gate", "up", "down"), get_args(Matrix), strict=True))
TARGETS = {name: [name] for name in get_args(Matrix)} | {"all-linear": list(get_args(Matrix))}
TARGETS |= {f"{theirs}_proj": [ours] for theirs, ours in _PEFT_NAMES.items()}
# In a source's tally: why examples were left out, and that they were shortened.
CUT_OFF, IDENTICAL, TRUNCATED = "cut_off", "identical", "truncated"

_Weight = Annotated[Number, Field(ge=0)]
_Share = Annotated[Number, Field(ge=0, le=1)]
_PPO = only_for("ppo")
# In a step's first update the model is still the one that sampled, so there is nothing to clip.
_UPDATES = OnlyIf("`rl.updates` is more than 1", lambda own, _: own.updates > 1)


def example_warnings(left_out: int, truncated: int) -> list[str]:
    counts = {
        "Examples left out, with no room for an answer, or with two equal ones": left_out,
        "Examples shortened to data.sequence_length": truncated,
    }
    return [f"{what}: {count:,}." for what, count in counts.items() if count]


class Lora(Section):
    rank: Annotated[Count, Field(le=1024)] = 16
    """Of each adapter."""
    alpha: Positive = 32.0
    """An adapter's product is scaled by `alpha / rank`."""
    targets: Annotated[list[Matrix], Field(min_length=1)] = [  # noqa: RUF012 (pydantic copies it)
        *("query", "key", "value", "output", "gate", "up", "down")
    ]
    """The matrices that get one, which routed experts never do. peft's `q_proj` or `all-linear` work too."""

    @field_validator("targets", mode="before")
    @classmethod
    def _read_peft_names(cls, given: Any) -> Any:
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list):
            return given
        for name in map(str, names):
            if name not in TARGETS:
                raise InvalidValue(
                    "", f"'{name:.60}' cannot get an adapter", f"Choose from: {', '.join(TARGETS)}."
                )
        return [ours for name in names for ours in TARGETS[name]]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Dpo(Section):
    beta: Positive = 0.1
    """How strongly the model is held to the reference."""


class Rl(Section):
    reward_function: FunctionName | None = None
    """`file.py:function`, which [scores completions](post-training.md#rewards)."""
    reward_model: Model | None = None
    """`{from: run:NAME}` of a `reward` run, with any other key of `model`. It adds to a function's reward."""
    max_new_tokens: Count = 256
    """The longest completion. A prompt may have the rest of `data.sequence_length`."""
    temperature: Positive = 1.0
    """Of the sampling, and so of the policy."""
    group_size: Count | None = None
    """Completions for each prompt. Null: 8 for `grpo`, and 1 for `ppo`."""
    kl_weight: _Weight = 0.04
    """Of the penalty for leaving the reference."""
    clip: Annotated[Positive, _UPDATES] = 0.2
    """How far a token's probability ratio may move before it stops counting."""
    updates: Annotated[Count, Field(le=64)] = 1
    """Optimizer updates in a step, each on all of its completions."""
    gamma: Annotated[_Share, _PPO] = 1.0
    """The discount."""
    gae_lambda: Annotated[_Share, _PPO] = 0.95
    """0 trusts the value head, and 1 the rewards that followed."""
    value_weight: Annotated[_Weight, _PPO] = 0.1
    """Of the value head's loss."""
    value_clip: Annotated[Positive, _PPO, _UPDATES] = 0.2
    """How far a value may move before it stops counting."""
