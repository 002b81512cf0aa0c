"""Cross-entropy on the answers' tokens."""

from jax import Array

from trainer.tasks.common.objective import Batch
from trainer.tasks.pretrain.loss import NextToken


class Answers(NextToken):
    def is_trained(self, rows: Batch) -> Array:
        return rows["trained"] > 0


OBJECTIVE = Answers
