"""PPO's clipped loss, with a value head and generalized advantage estimation."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.tasks.objective import Batch, Outputs, Totals, is_last_of_segment, is_trained, summed
from trainer.tasks.policy import MIN_SPREAD, PolicyObjective


class Ppo(PolicyObjective):
    """Follows Schulman et al. 2017, with a KL penalty in each token's reward (Ziegler et al. 2019)."""

    def count(self, batch: Batch) -> Array:
        return batch["trained"].sum()

    def compare(self, batch: Batch) -> Batch:
        rl, is_completion = self.recipe.rl, is_trained(batch)
        rewards = jnp.where(is_last_of_segment(batch["trained"]), batch["rewards"], 0)
        rewards -= rl.kl_weight * (batch["old"] - batch["reference"])
        values = jnp.where(is_completion, batch["values"], 0)
        next_values = jnp.pad(values[:, 1:], ((0, 0), (0, 1)))
        td_errors = jnp.where(is_completion, rewards + rl.gamma * next_values - values, 0)

        def step_back(later: Array, td_error: Array) -> tuple[Array, Array]:
            return (advantage := td_error + rl.gamma * rl.gae_lambda * later), advantage

        advantages = jax.lax.scan(step_back, jnp.zeros(len(values)), td_errors.T, reverse=True)[1].T
        count = jnp.maximum(is_completion.sum(), 1)
        mean = jnp.where(is_completion, advantages, 0).sum() / count
        centred = jnp.where(is_completion, advantages - mean, 0)
        spread = jnp.sqrt((centred**2).sum() / count)
        return {"advantages": centred / (spread + MIN_SPREAD), "returns": advantages + values}

    def task_totals(self, outputs: Outputs) -> Totals:
        model, rows, hidden = outputs.model, outputs.batch, outputs.hidden
        rl, is_completion = self.recipe.rl, outputs.is_trained
        losses, metrics = self._surrogate(self._log_policy(outputs), rows)
        values = model.scores(hidden)
        clipped = jnp.clip(values, rows["values"] - rl.value_clip, rows["values"] + rl.value_clip)
        errors = jnp.maximum((values - rows["returns"]) ** 2, (clipped - rows["returns"]) ** 2) / 2
        loss = jnp.where(is_completion, losses + rl.value_weight * errors, 0).sum()
        return Totals(loss, outputs.routers, metrics | {"value_loss": summed(errors, is_completion)})


OBJECTIVE = Ppo
