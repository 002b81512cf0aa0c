"""DPO (Rafailov et al. 2023, equation 7), and IPO (Azar et al. 2023, equation 17)."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.tasks.objective import Batch, Outputs, Totals
from trainer.tasks.preference import PreferenceObjective


class Dpo(PreferenceObjective):
    def annotate(self, model: Decoder, frozen: Mapping[str, Decoder], rows: Batch) -> Batch:
        return {"reference": Outputs(frozen["reference"], rows).log_likelihoods}

    def task_totals(self, outputs: Outputs) -> Totals:
        log_ratios = jnp.where(outputs.is_trained, outputs.log_likelihoods - outputs.batch["reference"], 0)
        return self.pair_totals(outputs, self.recipe.dpo.beta * log_ratios)

    def pair_losses(self, outputs: Outputs, chosen: Array, rejected: Array) -> Array:
        beta = self.recipe.dpo.beta
        if self.recipe.dpo.loss_type == "ipo":  # As in TRL, a text's log-ratio is its mean over the answer.
            lengths = [jnp.maximum(count, 1) for count in self.sums_by_text(outputs, outputs.is_trained)]
            return ((chosen / lengths[0] - rejected / lengths[1]) / beta - 1 / (2 * beta)) ** 2
        return super().pair_losses(outputs, chosen, rejected)


OBJECTIVE = Dpo
