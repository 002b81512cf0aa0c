"""What a task trains for. The loop and the step know an objective only by this signature."""

from collections.abc import Callable, Mapping

from jax import Array

from trainer.models.decoder import Decoder
from trainer.objectives.pretrain import next_token_loss
from trainer.objectives.totals import Totals

Objective = Callable[[Decoder, Mapping[str, Array]], Totals]

# By the recipe's `task`.
OBJECTIVES: dict[str, Objective] = {"pretrain": next_token_loss}
