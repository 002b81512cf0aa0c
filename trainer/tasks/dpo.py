"""Direct preference optimization (Rafailov et al. 2023, equation 7)."""

from collections.abc import Mapping

import jax.numpy as jnp

from trainer.models.decoder import Decoder
from trainer.tasks.objective import Batch, Outputs, Totals
from trainer.tasks.preference import PreferenceObjective


class Dpo(PreferenceObjective):
    def annotate(self, model: Decoder, frozen: Mapping[str, Decoder], rows: Batch) -> Batch:
        return {"reference": Outputs(frozen["reference"], rows).log_likelihoods}

    def task_totals(self, outputs: Outputs) -> Totals:
        log_ratios = jnp.where(outputs.is_trained, outputs.log_likelihoods - outputs.batch["reference"], 0)
        return self.pair_totals(outputs, self.recipe.dpo.beta * log_ratios)


OBJECTIVE = Dpo
