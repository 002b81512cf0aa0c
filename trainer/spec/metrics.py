"""The names under which `podctl metrics` and the trackers show a run's results."""

from typing import TypedDict

from trainer.spec.events import Event
from trainer.spec.recipe.evaluation import metrics_in


class StepMetrics(TypedDict, total=False):
    """`podctl metrics RUN` prints one line of JSON for each step, in order.

    A step that was repeated after a restart or a resume appears once, with its latest result. On a step
    that `train.skip_spikes` skipped, a value that is not finite is null. Your own program's lines have
    `step`, `loss`, `tokens_per_second` and whatever else it wrote.

    Some lines have more fields:

    - `own/loss`: The mean of the term that the function in `train.loss` adds.
    - `own/NAME`: The mean of each metric that this function returns.
    - `held_out_loss`: The mean loss over all held-out text, on steps that were evaluated.
    - `held_out_FIELD`: The held-out value of `z_loss`, of each `own/` field and of each of the task's
      fields.
    - `held_out/NAME/loss`: The loss on one held-out source.
    - `held_out/NAME/bits_per_byte`: That loss in bits per byte, in `pretrain` and `sft`.
    - `eval/TASK/METRIC`: A benchmark score, on steps that the recipe's `eval` scored.
    - `eval/TASK/METRIC/FILTER`: The same, for a metric that has a filter.
    - `skipped_records`: Bad records skipped so far, on steps that were saved.
    - `run`: The run's name, if you named a sweep or a recipe's stages.
    - `attempt`: The number of the launch or resume, from 1. Only `--replaced` adds it, which prints the
      earlier results of repeated steps instead.
    """

    step: int
    """The step's number, from 1."""
    time: float
    """When the step was reported."""
    loss: float | None
    """`pretrain`: the mean cross-entropy per token, in nats. `sft`: the same, over the answers' tokens.
    `dpo`: the mean over pairs, which starts at ln 2. `reward`: the mean Bradley-Terry loss over pairs.
    `grpo`: the clipped objective plus the KL penalty, as a mean over completions. `ppo`: the clipped
    objective plus the value loss, as a mean over tokens. Z-loss, router losses and `train.loss` are not
    included."""
    tokens_per_second: float
    """`tokens` over the time since the previous step, including any save or evaluation."""
    tokens: int
    """Tokens in the global batch, without padding."""
    learning_rate: float
    """The learning rate of this step."""
    gradient_norm: float | None
    """The global norm of the gradients, before clipping."""
    step_seconds: float
    """The time of the step alone, without saves and evaluations."""
    input_wait_seconds: float
    """How long one worker waited for its next batch during the step. `status` has each worker's wait."""
    z_loss: float
    """The mean squared log-partition function, before its weight. Only with `train.z_loss`."""
    skipped_steps: int
    """Steps skipped as spikes so far. Only with `train.skip_spikes`."""
    balance_loss: float
    """The routers' load-balancing loss, before its weight. Only with experts."""
    router_z_loss: float
    """The routers' z-loss, before its weight. Only with experts."""
    expert_load: list[float]
    """Each expert's share of the routing choices, as a mean over layers. Only with experts."""
    expert_load_max: float
    """The load of the busiest expert in any layer, as a multiple of an even share. Only with experts."""
    dropped_tokens: int
    """Routing choices that a full expert refused, summed over layers. Only with experts."""
    accuracy: float
    """The share of pairs whose chosen answer has the higher reward. Only in `dpo` and `reward`."""
    margin: float
    """`chosen_reward` minus `rejected_reward`. Only in `dpo` and `reward`."""
    chosen_reward: float
    """The mean reward of the chosen answers. Only in `reward`, and in `dpo`, where it is `dpo.beta` times
    the log-probability ratio to the reference model."""
    rejected_reward: float
    """The mean reward of the rejected answers. Only in `dpo` and `reward`."""
    reward: float
    """The mean reward of a completion, before any KL penalty. Only in `grpo` and `ppo`."""
    kl: float
    """The estimated KL divergence from the reference model, in nats per completion. Only in `grpo` and
    `ppo`."""
    completion_tokens: float
    """The mean length of a completion. Only in `grpo` and `ppo`."""
    clipped: float
    """The share of completion tokens whose objective was clipped. Only in `grpo` and `ppo`."""
    value_loss: float
    """The value head's loss per token, before its weight. Only in `ppo`."""


def evaluation_metrics(event: Event) -> dict[str, float]:
    """Return the metrics in a `held_out` or `scores` event. Other events have none."""
    if event["event"] == "scores":
        return {
            f"eval/{metric.name}": metric.value
            for metric in metrics_in(event["results"])
            if metric.value is not None
        }
    if event["event"] == "held_out":
        others = ("version", "event", "time", "step", "tokens", "sources")
        return {f"held_out_{name}": value for name, value in event.items() if name not in others} | {
            f"held_out/{source}/{name}": scores[name]
            for source, scores in event.get("sources", {}).items()
            for name in ("loss", "bits_per_byte")
            if scores[name] is not None
        }
    return {}
