"""What the schema and the estimates know of each task. The rest is in `trainer/tasks/NAME`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Task = Literal["pretrain", "sft", "dpo", "reward", "ppo", "grpo"]


@dataclass(frozen=True)
class TaskTraits:
    is_post_training: bool = True  # It reads examples, of which some may be left out.
    texts_per_example: int = 1  # each of up to `data.sequence_length` tokens
    has_reference: bool = False  # The loss compares the model with what it was at the start.
    has_rollouts: bool = False  # The model completes the batch's prompts before each step.
    has_head: bool = False  # which gives each token a number: a reward, or a value
    generates: bool = True  # Otherwise the model has no unembedding.
    group_size: int = 1  # by default, the completions of each prompt


TASKS: dict[Task, TaskTraits] = {
    "pretrain": TaskTraits(is_post_training=False),
    "sft": TaskTraits(),
    "dpo": TaskTraits(texts_per_example=2, has_reference=True),
    "reward": TaskTraits(texts_per_example=2, has_head=True, generates=False),
    "ppo": TaskTraits(has_reference=True, has_rollouts=True, has_head=True),
    "grpo": TaskTraits(has_reference=True, has_rollouts=True, group_size=8),
}
ROLLOUT_TASKS = tuple(name for name, traits in TASKS.items() if traits.has_rollouts)
SCORER_TASKS = tuple(name for name, traits in TASKS.items() if not traits.generates)


# What the tasks add to a step's metrics, in the order in which the dashboard shows them.
TASK_METRICS = ("accuracy", "margin", "reward", "kl", "completion_tokens")
OWN_METRIC = "own/"  # before the names of those of `train.loss`


def shown_metrics(names: Iterable[str], prefix: str = "") -> list[str]:
    """Those among `names`, with `prefix` taken off, that a progress line or the dashboard has."""
    bare = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return [name for name in TASK_METRICS if name in bare] + [
        name for name in bare if name.startswith(OWN_METRIC)
    ]
