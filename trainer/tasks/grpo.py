"""GRPO's clipped loss, with each prompt's group of completions as the baseline."""

import jax.numpy as jnp
from jax import Array

from trainer.tasks.objective import Batch, Outputs, Totals
from trainer.tasks.policy import MIN_SPREAD, PolicyObjective, bounded_exp


class Grpo(PolicyObjective):
    """Follows Shao et al. 2024, equations 3 and 4. A prompt's completions are in neighbouring rows."""

    def count(self, batch: Batch) -> Array:
        return batch["trained"].any(axis=1).sum()

    def compare(self, batch: Batch) -> Batch:
        groups = batch["rewards"].reshape(-1, self.recipe.group_size)
        spread = groups.std(axis=1, ddof=1, keepdims=True) + MIN_SPREAD
        return {"advantages": ((groups - groups.mean(axis=1, keepdims=True)) / spread).reshape(-1, 1)}

    def task_totals(self, outputs: Outputs) -> Totals:
        rows, is_completion = outputs.batch, outputs.is_trained
        log_policy = self._log_policy(outputs)
        losses, metrics = self._surrogate(log_policy, rows)
        gap = rows["reference"] - log_policy
        losses += self.recipe.rl.kl_weight * (bounded_exp(gap) - gap - 1)
        by_row = jnp.where(is_completion, losses, 0).sum(axis=1) / jnp.maximum(is_completion.sum(axis=1), 1)
        return Totals(by_row.sum(), outputs.routers, metrics)


OBJECTIVE = Grpo
