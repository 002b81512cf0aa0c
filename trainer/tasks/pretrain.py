"""Next-token cross-entropy on packed rows."""

import jax.numpy as jnp
from jax import Array

from trainer.tasks.objective import Batch, Objective, Outputs, Totals, is_trained


class NextToken(Objective):
    def count(self, batch: Batch) -> Array:
        return is_trained(batch).sum()

    def task_totals(self, outputs: Outputs) -> Totals:
        return Totals(jnp.where(outputs.is_trained, -outputs.log_likelihoods, 0).sum(), outputs.routers, {})


OBJECTIVE = NextToken
