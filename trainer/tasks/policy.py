"""The base of PPO and GRPO. A row is a prompt and the model's completion, whose score is in `rewards`."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.tasks.objective import Batch, Objective, Outputs, is_last_of_segment, is_trained, summed

MIN_SPREAD = 1e-4  # added to a standard deviation before dividing by it
_LARGEST_LOG_RATIO = 20  # keeps exp() from overflowing


class PolicyObjective(Objective):
    def annotate(self, model: Decoder, frozen: Mapping[str, Decoder], rows: Batch) -> Batch:
        hidden, reference = Outputs(model, rows).hidden, frozen["reference"]
        fields = {
            "old": self._log_policy(model, hidden, rows),
            "reference": self._log_policy(reference, Outputs(reference, rows).hidden, rows),
        }
        if self.recipe.traits.has_head:
            fields["values"] = model.scores(hidden)
        if scorer := frozen.get("reward_model"):
            scores = scorer.scores(Outputs(scorer, rows).hidden)
            at_the_end = jnp.where(is_last_of_segment(rows["segments"]), scores, 0)
            fields["rewards"] = rows["rewards"] + at_the_end.sum(axis=1, keepdims=True)
        return fields

    def _log_policy(self, model: Decoder, hidden: Array, rows: Batch) -> Array:
        """Return the log-probability of each token of the completion, and 0 elsewhere."""
        scores = model.score_tokens(hidden / self.recipe.rl.temperature, rows["targets"])
        return jnp.where(is_trained(rows), scores.log_likelihoods, 0)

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
