"""A reward model's loss."""

import jax.numpy as jnp

from trainer.models.decoder import Decoder
from trainer.tasks.common.objective import Batch, Totals, hidden_states, is_last_of_segment
from trainer.tasks.common.preference_loss import PreferenceObjective


class BradleyTerry(PreferenceObjective):
    """A text's reward is the head's number at its last token."""

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        hidden, routers = hidden_states(model, rows)
        return self._totals(
            jnp.where(is_last_of_segment(rows["segments"]), model.scores(hidden), 0), rows, routers
        )


OBJECTIVE = BradleyTerry
