"""The base of PPO and GRPO. A row is a prompt and the model's completion, whose score is in `rewards`."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.tasks.objective import (
    Batch,
    Objective,
    Outputs,
    is_last_of_segment,
    is_trained,
    rows_after,
    summed,
)

MIN_SPREAD = 1e-4  # added to a standard deviation before dividing by it
_LARGEST_LOG_RATIO = 20  # keeps exp() from overflowing


class PolicyObjective(Objective):
    def annotate(self, model: Decoder, frozen: Mapping[str, Decoder], rows: Batch) -> Batch:
        outputs = Outputs(model, rows)
        fields = {"old": self._log_policy(outputs)}
        fields["reference"] = self._log_policy(Outputs(frozen["reference"], rows_after(fields, rows)))
        if self.recipe.traits.has_head:
            fields["values"] = model.scores(outputs.hidden)
        if scorer := frozen.get("reward_model"):
            scores = scorer.scores(Outputs(scorer, rows_after(fields, rows)).hidden)
            at_the_end = jnp.where(is_last_of_segment(rows["segments"]), scores, 0)
            fields["rewards"] = rows["rewards"] + at_the_end.sum(axis=1, keepdims=True)
        return fields

    def _log_policy(self, outputs: Outputs) -> Array:
        """Return the log-probability of each token of the completion, and 0 elsewhere."""
        return jnp.where(outputs.is_trained, outputs.scores_at(self.recipe.rl.temperature).log_likelihoods, 0)

    def _surrogate(self, log_policy: Array, rows: Batch) -> tuple[Array, dict[str, Array]]:
        """Return each token's clipped loss, and the metrics that PPO and GRPO share."""
        clip, is_completion, advantages = self.recipe.rl.clip, is_trained(rows), rows["advantages"]
        ratio = bounded_exp(log_policy - rows["old"])
        unclipped, clipped = ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages
        exists = is_completion.any(axis=1)
        metrics = {
            "reward": summed(rows["rewards"][:, 0], exists),
            "kl": summed((rows["old"] - rows["reference"]).sum(axis=1), exists),
            "completion_tokens": summed(is_completion.sum(axis=1), exists),
            "clipped": summed(clipped < unclipped, is_completion),
        }
        return -jnp.where(clipped < unclipped, clipped, unclipped), metrics


def bounded_exp(log_ratio: Array) -> Array:
    return jnp.exp(jnp.minimum(log_ratio, _LARGEST_LOG_RATIO))
