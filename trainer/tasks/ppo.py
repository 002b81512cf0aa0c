"""PPO's clipped loss, with a value head and generalized advantage estimation."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.tasks.objective import Batch, Outputs, Totals, is_last_of_segment, is_trained, summed
from trainer.tasks.policy import MIN_SPREAD, PolicyObjective


class Ppo(PolicyObjective):
    """Schulman et al. 2017, with the KL penalty in each token's reward, as in Ziegler et al. 2019."""

    def count(self, batch: Batch) -> Array:
        return batch["trained"].sum()

    def compare(self, batch: Batch) -> Batch:
        rl, is_new = self.recipe.rl, is_trained(batch)
        rewards = jnp.where(is_last_of_segment(batch["trained"]), batch["rewards"], 0)
        rewards -= rl.kl_weight * (batch["old"] - batch["reference"])
        values = jnp.where(is_new, batch["values"], 0)
        td_errors = jnp.where(
            is_new, rewards + rl.gamma * jnp.pad(values[:, 1:], ((0, 0), (0, 1))) - values, 0
        )

        def add_earlier(later: Array, td_error: Array) -> tuple[Array, Array]:
            return (advantage := td_error + rl.gamma * rl.gae_lambda * later), advantage

        advantages = jax.lax.scan(add_earlier, jnp.zeros(len(values)), td_errors.T, reverse=True)[1].T
        count = jnp.maximum(is_new.sum(), 1)
        centred = jnp.where(is_new, advantages - jnp.where(is_new, advantages, 0).sum() / count, 0)
        spread = jnp.sqrt((centred**2).sum() / count)
        return {"advantages": centred / (spread + MIN_SPREAD), "returns": advantages + values}

    def task_totals(self, outputs: Outputs) -> Totals:
        model, rows, hidden = outputs.model, outputs.batch, outputs.hidden
        rl, is_new = self.recipe.rl, outputs.is_trained
        losses, metrics = self._surrogate(self._log_policy(model, hidden, rows), rows)
        values = model.scores(hidden)
        clipped = jnp.clip(values, rows["values"] - rl.value_clip, rows["values"] + rl.value_clip)
        errors = jnp.maximum((values - rows["returns"]) ** 2, (clipped - rows["returns"]) ** 2) / 2
        loss = jnp.where(is_new, losses + rl.value_weight * errors, 0).sum()
        return Totals(loss, outputs.routers, metrics | {"value_loss": summed(errors, is_new)})


OBJECTIVE = Ppo
