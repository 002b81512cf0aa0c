"""Encode preference pairs. A row's segments alternate between a chosen text and a rejected one."""

import itertools
from collections import Counter

import numpy as np

from trainer.data.formats.reader import TemplateLimitation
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
        """Both sides keep the same end of the prompt: half of the limit, or more if the answers allow."""
        exchange = self._read(columns)
        if exchange.answers[0] == exchange.answers[1]:
            tally[IDENTICAL] += 1
            return []
        answered = [text for answer in exchange.answers for text in self._tokenize(exchange, answer)]
        if len(answered) > len(_SIDES):
            raise TemplateLimitation(
                f"{self.tokenizer.template_name} cannot show all turns of an answer whole in one text",
                "Move all but the last turn into the prompt, or set chat_template to another.",
            )
        # Cut each side where the model's own completion would stop.
        sides = [TokenSequence.of(text).cut(0, text.answers[-1].stop) for text in answered]
        shared = common_length(answered[0].ids, answered[1].ids)
        prompt_length = min(shared, *(text.answers[0].start for text in answered))
        longest = max(len(side.ids) for side in sides)
        kept = max(self._limit - (longest - prompt_length), self._limit // 2)
        start = max(prompt_length - kept, 0)
        chosen, rejected = (side.cut(start, start + self._limit) for side in sides)
        if np.array_equal(chosen.ids, rejected.ids) or not (
            chosen.is_answer[1:].any() and rejected.is_answer[1:].any()
        ):
            tally[CUT_OFF if longest > self._limit else IDENTICAL] += 1
            return []
        if longest > self._limit:
            tally[TRUNCATED] += 1
        fields = np.hstack([chosen.fields(1), rejected.fields(2)])
        return [Example(fields, identity_of(answered[0].ids, prompt_length))]

    def describe(self, row: Fields, sources: list[int]) -> list[Segment]:
        segments = super().describe(row, [source for source in sources for _ in _SIDES])
        return [segment | {"side": side} for segment, side in zip(segments, itertools.cycle(_SIDES))]


ENCODING = PairEncoding
