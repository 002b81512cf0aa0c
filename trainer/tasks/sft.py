"""Cross-entropy, on the tokens that the encoding marks as `trained`: those of the answers."""

from trainer.tasks.pretrain import NextToken

OBJECTIVE = NextToken
