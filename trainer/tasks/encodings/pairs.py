"""Preference pairs. A row's segments are a chosen text and a rejected one, by turns."""

import itertools
from collections import Counter

import numpy as np

from trainer.data.formats.reader import Inexpressible
from trainer.data.stream.corpus import Example
from trainer.data.stream.encoding import Fields, Segment
from trainer.data.tokenization.conversation import common_length
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL, TRUNCATED
from trainer.tasks.encodings.columns import Columns, Exchange, read_exchange
from trainer.tasks.encodings.examples import ExampleEncoding, TokenSequence, identity_of

_SIDES = ("chosen", "rejected")


class PairEncoding(ExampleEncoding):
    def _read(self, columns: Columns) -> Exchange:
        return read_exchange(columns, answers=2)

    def _examples(self, columns: Columns, tally: Counter[str]) -> list[Example]:
        """Both keep the same end of the prompt: half of the limit, or more if the answers leave room."""
        exchange = self._read(columns)
        if exchange.answers[0] == exchange.answers[1]:
            tally[IDENTICAL] += 1
            return []
        answered = [each for answer in exchange.answers for each in self._tokenize(exchange, answer)]
        if len(answered) > len(_SIDES):
            raise Inexpressible(
                f"{self.tokenizer.template_name} cannot show all turns of an answer whole in one text",
                "Move all but the last turn into the prompt, or set chat_template to another.",
            )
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
            return []
        tally.update([TRUNCATED] * (longest > self._limit))
        fields = np.hstack([chosen.fields(1), rejected.fields(2)])
        return [Example(fields, identity_of(answered[0].ids, given))]

    def describe(self, row: Fields, sources: list[int]) -> list[Segment]:
        segments = super().describe(row, [source for source in sources for _ in _SIDES])
        return [segment | {"side": side} for segment, side in zip(segments, itertools.cycle(_SIDES))]


ENCODING = PairEncoding
