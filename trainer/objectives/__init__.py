"""What a task trains for. The loop and the step know an objective only by this signature."""

from collections.abc import Callable, Mapping

from jax import Array

from trainer.models.decoder import Decoder
from trainer.objectives.pretrain import next_token_loss

# Returns the loss summed over what counts, and the count, so that unequal parts of a batch add up exactly.
Objective = Callable[[Decoder, Mapping[str, Array]], tuple[Array, Array]]

# By the recipe's `task`.
OBJECTIVES: dict[str, Objective] = {"pretrain": next_token_loss}
