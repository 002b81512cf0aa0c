"""Preference pairs. A row's segments are a chosen text and a rejected one, by turns."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from trainer.data.formats.reader import Record
from trainer.data.stream.encoding import Fields
from trainer.data.stream.example import Example
from trainer.data.tokenization.chat import common_length
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL, TRUNCATED
from trainer.tasks.common import columns
from trainer.tasks.common.examples import ExampleEncoding, TokenSequence, identity_of

_SIDES = ("chosen", "rejected")


class PairEncoding(ExampleEncoding):
    def encode(self, record: Record, tally: Counter[str]) -> Example | None:
        """Both keep the same end of the prompt: half of the limit, or more if the answers leave room."""
        prompt, *answers = columns.preference(record)
        if answers[0] == answers[1]:
            tally[IDENTICAL] += 1
            return None
        answered = [self._tokenize(prompt, answer, record) for answer in answers]
        # Each ends where a completion of the model's own would.
        sides = [TokenSequence.of(each).cut(0, each.answers[-1].stop) for each in answered]
        given = min(
            common_length(answered[0].ids, answered[1].ids), *(each.answers[0].start for each in answered)
        )
        longest = max(len(side.ids) for side in sides)
        start = given - min(given, max(self._limit - (longest - given), self._limit // 2))
        chosen, rejected = (side.cut(start, start + self._limit) for side in sides)
        if np.array_equal(chosen.ids, rejected.ids) or not (
            chosen.is_answer[1:].any() and rejected.is_answer[1:].any()
        ):
            tally[CUT_OFF if longest > self._limit else IDENTICAL] += 1
            return None
        tally.update([TRUNCATED] * (longest > self._limit))
        return Example(np.hstack([chosen.fields(1), rejected.fields(2)]), identity_of(answered[0].ids, given))

    def describe(self, row: Fields, sources: list[int]) -> list[dict[str, Any]]:
        segments = super().describe(row, [source for source in sources for _ in _SIDES])
        return [segment | {"side": side} for segment, side in zip(segments, itertools.cycle(_SIDES))]
