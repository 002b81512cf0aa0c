"""The Bradley-Terry loss on the rewards of a chosen and a rejected text."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.routing import RouterTotals
from trainer.tasks.common.objective import (
    Batch,
    Objective,
    Totals,
    summed,
)


class PreferenceObjective(Objective):
    def count(self, batch: Batch) -> Array:
        return batch["segments"].max(axis=1).sum() // 2

    def _totals(self, rewards: Array, rows: Batch, routers: RouterTotals | None) -> Totals:
        """A text's reward is the sum of its tokens' `rewards`."""
        segments = rows["segments"]
        numbers = 1 + jnp.arange(2 * min(self.recipe.data.segment_limit, segments.shape[1] // 2))
        by_text = jnp.where(segments[..., None] == numbers, rewards[..., None], 0).sum(axis=1)
        chosen, rejected = by_text[:, 0::2], by_text[:, 1::2]
        margin, exists = chosen - rejected, numbers[1::2] <= segments.max(axis=1, keepdims=True)
        metrics = {
            "accuracy": margin > 0,
            "margin": margin,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        loss = jnp.where(exists, -jax.nn.log_sigmoid(margin), 0).sum()
        return Totals(loss, routers, {name: summed(values, exists) for name, values in metrics.items()})
