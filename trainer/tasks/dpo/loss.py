"""DPO's loss."""

import jax.numpy as jnp

from trainer.tasks.common.objective import Batch, Models, Outputs, Totals
from trainer.tasks.common.preference_loss import PreferenceObjective


class Dpo(PreferenceObjective):
    """Rafailov et al. 2023, equation 7."""

    def annotate(self, models: Models, rows: Batch) -> Batch:
        assert models.reference
        return {"reference": Outputs(models.reference, rows).log_likelihoods}

    def task_totals(self, outputs: Outputs) -> Totals:
        rows = outputs.batch
        gains = outputs.log_likelihoods - rows["reference"]
        return self._totals(
            jnp.where(outputs.is_trained, self.recipe.dpo.beta * gains, 0), rows, outputs.routers
        )


OBJECTIVE = Dpo
