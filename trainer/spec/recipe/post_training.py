"""The sections of a recipe that only post-training reads."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator

from trainer.spec.errors import counted
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.section import Count, InvalidValue, Number, OnlyIf, Positive, Section, only_for
from trainer.spec.recipe.user_code import FunctionName

Matrix = Literal["query", "key", "value", "output", "gate", "up", "down"]
_PEFT_NAMES = dict(zip(("q", "k", "v", "o", "gate", "up", "down"), get_args(Matrix), strict=True))
TARGETS = {name: [name] for name in get_args(Matrix)} | {"all-linear": list(get_args(Matrix))}
TARGETS |= {f"{theirs}_proj": [ours] for theirs, ours in _PEFT_NAMES.items()}
# A source's tally counts examples under these keys. The first two kinds are left out, and the last shortened.
CUT_OFF, IDENTICAL, TRUNCATED = "cut_off", "identical", "truncated"

_Weight = Annotated[Number, Field(ge=0)]
_Share = Annotated[Number, Field(ge=0, le=1)]
_PPO = only_for("ppo")
# In a step's first update the model is still the one that sampled, so there is nothing to clip.
_UPDATES = OnlyIf("`rl.updates` is more than 1", lambda rl, _: rl.updates > 1)


def example_warnings(left_out: int, truncated: int, *, is_one_pass: bool = False) -> list[str]:
    """A stream's counts include every pass over the data, and examples that it has prefetched."""
    scope = "" if is_one_pass else ", summed over all passes through the data"
    return [
        f"{counted(count, 'example')} {'was' if count == 1 else 'were'} {fate}{scope}."
        for fate, count in (("left out", left_out), ("shortened", truncated))
        if count
    ]


def example_remedies(
    tally: Mapping[str, int], length: int, setting: str = "data.sequence_length"
) -> list[str]:
    """Say how to keep each kind of example that the tally counts. Each text fits one dashboard line."""
    remedies = {
        CUT_OFF: f"Raise {setting} ({length}) to keep examples with no room for an answer.",
        IDENTICAL: "Pairs whose two answers are the same are left out. Correct or remove them.",
        TRUNCATED: f"Raise {setting} ({length}) to keep long examples whole.",
    }
    return [remedy for cause, remedy in remedies.items() if tally.get(cause)]


class Lora(Section):
    rank: Annotated[Count, Field(le=1024)] = 16
    """The rank of each adapter (`r` in peft)."""
    alpha: Positive = 32.0
    """Each adapter's output is scaled by `alpha / rank` (`lora_alpha` in peft)."""
    targets: Annotated[list[Matrix], Field(min_length=1)] = list(get_args(Matrix))  # noqa: RUF012
    """The matrices that get an adapter, by podctl's names or by peft's. Routed experts never get one."""

    @field_validator("targets", mode="before")
    @classmethod
    def _read_peft_names(cls, targets: Any) -> Any:
        names = [targets] if isinstance(targets, str) else targets
        if not isinstance(names, list):
            return targets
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
    """How strongly the model is held to the reference model, which is a frozen copy of its starting
    weights.
    """
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    """The loss, as TRL names it. `sigmoid` is DPO's. `ipo` draws the gap between the two answers' mean
    log-ratios to `1 / (2 * beta)`, so it does not keep growing.
    """


class Rl(Section):
    reward_function: FunctionName | None = None
    """`file.py:function`, which scores completions as a reward function does in TRL.

    It is called with keyword arguments that are lists: `prompts`, `completions`, `completion_ids`, and each
    other column of the records. It gets only those that it names, or all if it takes `**kwargs`. It must
    return one finite number for each completion. A completion is a list of one message if its prompt is a
    chat, and otherwise text.

    Each host calls it on its own rows, and the file is sent as that of a `transform` is. `random` and NumPy
    are seeded for each call, so a resume is exact if the function depends on nothing else.
    """
    reward_model: Model | None = None
    """A reward model, such as `{from: run:NAME}` for a `reward` run, with any other keys of `model`. It must
    have the policy's tokenizer. Its score is added to that of `reward_function`.
    """
    max_new_tokens: Count = 256
    """The most tokens in a completion. A prompt may take the rest of `data.sequence_length`."""
    temperature: Positive = 1.0
    """The sampling temperature. The loss computes its log-probabilities at this temperature too."""
    group_size: Count | None = None
    """The completions to sample for each prompt. Null means 8 for `grpo`, and 1 for `ppo`."""
    kl_weight: _Weight = 0.04
    """The weight of the KL penalty against the starting weights."""
    clip: Annotated[Positive, _UPDATES] = 0.2
    """The clipping range of a token's probability ratio, which PPO calls epsilon."""
    updates: Annotated[Count, Field(le=64)] = 1
    """The optimizer updates in one step. Each uses all of the step's completions."""
    gamma: Annotated[_Share, _PPO] = 1.0
    """The discount factor."""
    gae_lambda: Annotated[_Share, _PPO] = 0.95
    """The lambda of generalized advantage estimation. 0 trusts the value head, and 1 the observed rewards."""
    value_weight: Annotated[_Weight, _PPO] = 0.1
    """The weight of the value head's loss."""
    value_clip: Annotated[Positive, _PPO, _UPDATES] = 0.2
    """The clipping range of the value head's predictions."""
