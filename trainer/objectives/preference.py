"""Learning from pairs. A row's segments are a chosen text and a rejected one, by turns."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.models.routing import RouterTotals
from trainer.objectives.objective import (
    Batch,
    Models,
    Objective,
    Totals,
    hidden_states,
    is_last_of_segment,
    summed,
)


class _Pairs(Objective):
    def count(self, batch: Batch) -> Array:
        return batch["segments"].max(axis=1).sum() // 2

    def _totals(self, rewards: Array, rows: Batch, routers: RouterTotals | None) -> Totals:
        """A text's reward is the sum of its tokens' `rewards`."""
        segments = rows["segments"]
        numbers = 1 + jnp.arange(2 * min(self.recipe.data.max_segments, segments.shape[1] // 2))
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


class Dpo(_Pairs):
    """Rafailov et al. 2023, equation 7."""

    def annotate(self, models: Models, rows: Batch) -> Batch:
        assert models.reference
        hidden, _ = hidden_states(models.reference, rows)
        return {"reference": models.reference.log_likelihoods(hidden, rows["targets"])}

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        hidden, routers = hidden_states(model, rows)
        gains = model.log_likelihoods(hidden, rows["targets"]) - rows["reference"]
        return self._totals(jnp.where(rows["trained"] > 0, self.recipe.dpo.beta * gains, 0), rows, routers)


class BradleyTerry(_Pairs):
    """A text's reward is the head's number at its last token."""

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        hidden, routers = hidden_states(model, rows)
        return self._totals(
            jnp.where(is_last_of_segment(rows["segments"]), model.scores(hidden), 0), rows, routers
        )
