"""Supervised fine-tuning is cross-entropy on the answers, which the encoding marks as `trained`."""

from trainer.tasks.pretrain import NextToken

OBJECTIVE = NextToken
