"""What podctl must know of each task without importing JAX. The task's loss is in `trainer/tasks/NAME.py`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple


class FrozenModel(NamedTuple):
    """A model that a task runs and does not train. Its name is an item of the state and of a checkpoint."""

    # The recipe describes it under this section and key. Without one, it is the trained model as it began.
    key: tuple[str, str] | None = None
    is_scorer: bool = False  # It gives a text a reward, and has no unembedding.


FROZEN_MODELS = {
    "reference": FrozenModel(),
    "reward_model": FrozenModel(("rl", "reward_model"), is_scorer=True),
}


class TaskTraits(NamedTuple):
    encoding: Literal["documents", "answers", "pairs", "prompts"]  # a module of `trainer.tasks.encodings`
    frozen: tuple[str, ...] = ()  # names in `FROZEN_MODELS`
    has_head: bool = False  # A head gives each token a number: a reward, or a value.
    generates: bool = True  # False means that the model has no unembedding.
    has_token_loss: bool = False  # The loss is the cross-entropy of the next token.
    group_size: int = 1  # the default number of completions for each prompt

    @property
    def is_post_training(self) -> bool:
        """Whether the task reads examples, of which some may be left out."""
        return self.encoding != "documents"

    @property
    def texts_per_example(self) -> int:
        return 2 if self.encoding == "pairs" else 1

    @property
    def has_rollouts(self) -> bool:
        """Whether the model completes the batch's prompts before each step."""
        return self.encoding == "prompts"


TASKS = {
    "pretrain": TaskTraits("documents", has_token_loss=True),
    "sft": TaskTraits("answers", has_token_loss=True),
    "dpo": TaskTraits("pairs", frozen=("reference",)),
    "reward": TaskTraits("pairs", has_head=True, generates=False),
    "ppo": TaskTraits("prompts", frozen=("reference", "reward_model"), has_head=True),
    "grpo": TaskTraits("prompts", frozen=("reference", "reward_model"), group_size=8),
}
Task: Any = Literal[tuple(TASKS)]
ROLLOUT_TASKS = tuple(name for name, traits in TASKS.items() if traits.has_rollouts)
SCORER_TASKS = tuple(name for name, traits in TASKS.items() if not traits.generates)

# The dashboard shows these of the tasks' metrics, in this order.
TASK_METRICS = ("accuracy", "margin", "reward", "kl", "completion_tokens")
OWN_METRIC = "own/"  # This precedes the name of each metric of `train.loss`.


def frozen_model_keys(names: Iterable[str] = FROZEN_MODELS) -> list[tuple[str, str]]:
    """List the recipe's keys for those of these frozen models that have one."""
    return [key for name in names if (key := FROZEN_MODELS[name].key)]


def frozen_model_settings(settings: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """Return each frozen model's entry in settings that have not been validated yet."""
    return {
        (section, key): settings[section].get(key)
        for section, key in frozen_model_keys()
        if isinstance(settings.get(section), dict)
    }


def shown_metrics(names: Iterable[str], prefix: str = "") -> list[str]:
    """Choose the metrics for a progress line or the dashboard, and take `prefix` off their names."""
    bare = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    own_metrics = [name for name in bare if name.startswith(OWN_METRIC)]
    return [name for name in TASK_METRICS if name in bare] + own_metrics
