"""A reward model's loss."""

import jax.numpy as jnp

from trainer.tasks.common.objective import Outputs, Totals, is_last_of_segment
from trainer.tasks.common.preference_loss import PreferenceObjective


class BradleyTerry(PreferenceObjective):
    """A text's reward is the head's number at its last token."""

    def task_totals(self, outputs: Outputs) -> Totals:
        model, rows, hidden = outputs.model, outputs.batch, outputs.hidden
        return self._totals(
            jnp.where(is_last_of_segment(rows["segments"]), model.scores(hidden), 0), rows, outputs.routers
        )


OBJECTIVE = BradleyTerry
