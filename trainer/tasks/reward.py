"""A reward model's loss."""

import jax.numpy as jnp

from trainer.tasks.objective import Outputs, Totals, is_last_of_segment
from trainer.tasks.preference import PreferenceObjective


class BradleyTerry(PreferenceObjective):
    """A text's reward is the output of the head at its last token."""

    def task_totals(self, outputs: Outputs) -> Totals:
        is_last = is_last_of_segment(outputs.batch["segments"])
        return self.pair_totals(outputs, jnp.where(is_last, outputs.model.scores(outputs.hidden), 0))


OBJECTIVE = BradleyTerry
