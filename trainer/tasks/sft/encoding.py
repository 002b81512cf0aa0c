"""A chat, or a prompt and its completion. Only the assistant's tokens are targets."""

from collections import Counter

from trainer.data.formats.reader import Record
from trainer.data.stream.example import Example
from trainer.spec.recipe.post_training import CUT_OFF, TRUNCATED
from trainer.tasks.common import columns
from trainer.tasks.common.examples import ExampleEncoding, TokenSequence, identity_of


class AnswerEncoding(ExampleEncoding):
    def encode(self, record: Record, tally: Counter[str]) -> Example | None:
        answered = self._tokenize(*columns.demonstration(record), record)
        whole = TokenSequence.of(answered)
        if not whole.is_answer[: self._limit].any():
            tally[CUT_OFF] += 1
            return None
        tally.update([TRUNCATED] * whole.is_answer[self._limit :].any().item())
        return Example(
            whole.cut(0, self._limit).fields(1), identity_of(answered.ids, answered.answers[-1].start)
        )


ENCODING = AnswerEncoding
