"""Learning from rewards. A row is a prompt with the model's own completion, scored in `rewards`."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.objectives.objective import (
    Batch,
    Models,
    Objective,
    Totals,
    hidden_states,
    is_last_of_segment,
    summed,
)

_LEAST_SPREAD = 1e-4  # of the rewards in a group, or the advantages in a batch
_LARGEST_LOG_RATIO = 20  # beyond which exp() soon overflows


class _Policy(Objective):
    def annotate(self, models: Models, rows: Batch) -> Batch:
        assert models.reference
        hidden, _ = hidden_states(models.current, rows)
        fields = {
            "old": self._log_policy(models.current, hidden, rows),
            "reference": self._log_policy(models.reference, hidden_states(models.reference, rows)[0], rows),
        }
        if hasattr(models.current, "head"):
            fields["values"] = models.current.scores(hidden)
        if models.reward:
            scores = models.reward.scores(hidden_states(models.reward, rows)[0])
            at_the_end = jnp.where(is_last_of_segment(rows["segments"]), scores, 0)
            fields["rewards"] = rows["rewards"] + at_the_end.sum(axis=1, keepdims=True)
        return fields

    def _log_policy(self, model: Decoder, hidden: Array, rows: Batch) -> Array:
        """Of the completion's tokens, and 0 elsewhere."""
        found = model.log_likelihoods(hidden / self.recipe.rl.temperature, rows["targets"])
        return jnp.where(rows["trained"] > 0, found, 0)

    def _surrogate(self, log_policy: Array, rows: Batch) -> tuple[Array, dict[str, Array]]:
        """Each token's clipped loss, and the metrics that both tasks have."""
        clip, is_new, advantages = self.recipe.rl.clip, rows["trained"] > 0, rows["advantages"]
        ratio = _bounded_exp(log_policy - rows["old"])
        plain, clipped = ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages
        exists = is_new.any(axis=1)
        metrics = {
            "reward": summed(rows["rewards"][:, 0], exists),
            "kl": summed((rows["old"] - rows["reference"]).sum(axis=1), exists),
            "completion_tokens": summed(is_new.sum(axis=1), exists),
            "clipped": summed(clipped < plain, is_new),
        }
        return -jnp.where(clipped < plain, clipped, plain), metrics


class Ppo(_Policy):
    """Schulman et al. 2017, with the KL penalty in each token's reward, as in Ziegler et al. 2019."""

    def count(self, batch: Batch) -> Array:
        return batch["trained"].sum()

    def compare(self, batch: Batch) -> Batch:
        rl, is_new = self.recipe.rl, batch["trained"] > 0
        rewards = jnp.where(is_last_of_segment(batch["trained"]), batch["rewards"], 0)
        rewards -= rl.kl_weight * (batch["old"] - batch["reference"])
        values = jnp.where(is_new, batch["values"], 0)
        surprises = jnp.where(
            is_new, rewards + rl.gamma * jnp.pad(values[:, 1:], ((0, 0), (0, 1))) - values, 0
        )

        def add_earlier(later: Array, surprise: Array) -> tuple[Array, Array]:
            return (advantage := surprise + rl.gamma * rl.gae_lambda * later), advantage

        advantages = jax.lax.scan(add_earlier, jnp.zeros(len(values)), surprises.T, reverse=True)[1].T
        count = jnp.maximum(is_new.sum(), 1)
        centred = jnp.where(is_new, advantages - jnp.where(is_new, advantages, 0).sum() / count, 0)
        spread = jnp.sqrt((centred**2).sum() / count)
        return {"advantages": centred / (spread + _LEAST_SPREAD), "returns": advantages + values}

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        rl, is_new = self.recipe.rl, rows["trained"] > 0
        hidden, routers = hidden_states(model, rows)
        losses, metrics = self._surrogate(self._log_policy(model, hidden, rows), rows)
        values = model.scores(hidden)
        clipped = jnp.clip(values, rows["values"] - rl.value_clip, rows["values"] + rl.value_clip)
        errors = jnp.maximum((values - rows["returns"]) ** 2, (clipped - rows["returns"]) ** 2) / 2
        loss = jnp.where(is_new, losses + rl.value_weight * errors, 0).sum()
        return Totals(loss, routers, metrics | {"value_loss": summed(errors, is_new)})


class Grpo(_Policy):
    """Shao et al. 2024, equations 3 and 4. A prompt's completions are in neighbouring rows."""

    def count(self, batch: Batch) -> Array:
        return batch["trained"].any(axis=1).sum()

    def compare(self, batch: Batch) -> Batch:
        groups = batch["rewards"].reshape(-1, self.recipe.group_size)
        spread = groups.std(axis=1, ddof=1, keepdims=True) + _LEAST_SPREAD
        return {"advantages": ((groups - groups.mean(axis=1, keepdims=True)) / spread).reshape(-1, 1)}

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        hidden, routers = hidden_states(model, rows)
        log_policy, is_new = self._log_policy(model, hidden, rows), rows["trained"] > 0
        losses, metrics = self._surrogate(log_policy, rows)
        gap = rows["reference"] - log_policy
        losses += self.recipe.rl.kl_weight * (_bounded_exp(gap) - gap - 1)
        by_row = jnp.where(is_new, losses, 0).sum(axis=1) / jnp.maximum(is_new.sum(axis=1), 1)
        return Totals(by_row.sum(), routers, metrics)


def _bounded_exp(log_ratio: Array) -> Array:
    return jnp.exp(jnp.minimum(log_ratio, _LARGEST_LOG_RATIO))
