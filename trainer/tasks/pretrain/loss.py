"""Next-token cross-entropy on packed rows."""

import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.tasks.common.objective import Batch, Objective, Totals, hidden_states


class NextToken(Objective):
    def is_trained(self, rows: Batch) -> Array:
        return rows["segments"] > 0

    def count(self, batch: Batch) -> Array:
        return self.is_trained(batch).sum()

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        hidden, routers = hidden_states(model, rows)
        losses = jnp.where(self.is_trained(rows), -model.log_likelihoods(hidden, rows["targets"]), 0)
        return Totals(losses.sum(), routers, {})


OBJECTIVE = NextToken
