"""A chat, a prompt and its completion, or what is rendered already. Only the answers are targets."""

from collections import Counter

from trainer.data.stream.corpus import Example
from trainer.spec.recipe.post_training import CUT_OFF, TRUNCATED
from trainer.tasks.common.columns import Columns, Exchange, has_question, read_exchange
from trainer.tasks.common.examples import ExampleEncoding, TokenSequence, identity_of, prompt_ids
from trainer.tasks.sft.rendered import read_rendered


class AnswerEncoding(ExampleEncoding):
    def _read(self, columns: Columns) -> Exchange | TokenSequence | str:
        rendered = None if has_question(columns) else read_rendered(columns, self.tokenizer)
        return read_exchange(columns, answers=1) if rendered is None else rendered

    def _examples(self, columns: Columns, tally: Counter[str]) -> list[Example]:
        found = self._read(columns)
        if isinstance(found, TokenSequence):
            sequences, identity = [found], identity_of(found.ids.tolist(), int(found.is_answer.argmax()))
        else:
            answered = (
                [self._ended(prompt_ids(self.tokenizer, found), 1)]
                if isinstance(found, str)
                else self._tokenize(found, *found.answers)
            )
            sequences = list(map(TokenSequence.of, answered))
            identity = identity_of(answered[0].ids, answered[0].answers[-1].start)
        kept = [whole for whole in sequences if whole.is_answer[: self._limit].any()]
        tally.update([CUT_OFF] * (len(sequences) - len(kept)))
        tally.update(TRUNCATED for whole in kept if whole.is_answer[self._limit :].any())
        return [Example(whole.cut(0, self._limit).fields(1), identity) for whole in kept]


ENCODING = AnswerEncoding
