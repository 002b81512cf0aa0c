"""DPO's loss."""

import jax.numpy as jnp

from trainer.models.decoder import Decoder
from trainer.tasks.common.objective import Batch, Models, Totals, hidden_states
from trainer.tasks.common.preference_loss import PreferenceObjective


class Dpo(PreferenceObjective):
    """Rafailov et al. 2023, equation 7."""

    def annotate(self, models: Models, rows: Batch) -> Batch:
        assert models.reference
        hidden, _ = hidden_states(models.reference, rows)
        return {"reference": models.reference.log_likelihoods(hidden, rows["targets"])}

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        hidden, routers = hidden_states(model, rows)
        gains = model.log_likelihoods(hidden, rows["targets"]) - rows["reference"]
        return self._totals(jnp.where(rows["trained"] > 0, self.recipe.dpo.beta * gains, 0), rows, routers)


OBJECTIVE = Dpo
