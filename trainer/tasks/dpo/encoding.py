"""Preference pairs."""

from trainer.tasks.common.pairs import PairEncoding

ENCODING = PairEncoding
