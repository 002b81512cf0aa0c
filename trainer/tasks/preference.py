"""The base of the tasks on preference pairs. A row's segments alternate between chosen and rejected texts."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.tasks.objective import Batch, Objective, Outputs, Totals, summed


class PreferenceObjective(Objective):
    def count(self, batch: Batch) -> Array:
        return batch["segments"].max(axis=1).sum() // 2

    def pair_totals(self, outputs: Outputs, token_rewards: Array) -> Totals:
        """Sum the loss over the pairs. A text's reward is the sum of its `token_rewards`."""
        chosen, rejected = self.sums_by_text(outputs, token_rewards)
        exists = jnp.arange(chosen.shape[1]) < outputs.batch["segments"].max(axis=1, keepdims=True) // 2
        metrics = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        loss = jnp.where(exists, self.pair_losses(outputs, chosen, rejected), 0).sum()
        sums = {name: summed(values, exists) for name, values in metrics.items()}
        return Totals(loss, outputs.routers, sums)

    def pair_losses(self, outputs: Outputs, chosen: Array, rejected: Array) -> Array:
        """Give the Bradley-Terry loss of each pair, from its two rewards."""
        return -jax.nn.log_sigmoid(chosen - rejected)

    def sums_by_text(self, outputs: Outputs, values: Array) -> tuple[Array, Array]:
        """Sum the values over each chosen and each rejected text: [rows, time] -> [rows, pairs]."""
        segments = outputs.batch["segments"]
        numbers = 1 + jnp.arange(2 * min(self.recipe.data.segment_limit, segments.shape[1] // 2))
        sums = jnp.where(segments[..., None] == numbers, values[..., None], 0).sum(axis=1)
        return sums[:, 0::2], sums[:, 1::2]
