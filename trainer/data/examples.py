"""From a record to what a post-training task packs: an answer, a pair of answers, or a prompt."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data import columns
from trainer.data.batch import EXAMPLE_FIELDS
from trainer.data.chat import Chat, Marked, common_length
from trainer.data.columns import Text
from trainer.data.formats.reader import BadRecord, Record
from trainer.data.tokenizer import Tokenizer
from trainer.spec.post_training import CUT_OFF, IDENTICAL, PAIR_TASKS, TRUNCATED
from trainer.spec.recipe import Recipe

_SHORTEST_TELLING_PROMPT = 8


@dataclass(frozen=True)
class Example:
    """It is packed whole."""

    fields: NDArray[np.int32]  # [EXAMPLE_FIELDS, tokens]. Its own segments count from 1.
    identity: str  # Equal ones fall on the same side of the held-out split.
    record: Record | None = None  # for a reward function

    def __len__(self) -> int:
        """Like a segment's, one more than the room that it takes."""
        return self.fields.shape[1] + 1


class _Sequence(NamedTuple):
    ids: NDArray[np.int32]
    is_answer: NDArray[np.bool_]

    @classmethod
    def of(cls, marked: Marked) -> "_Sequence":
        is_answer = np.zeros(len(marked.ids), bool)
        for answer in marked.answers:
            is_answer[max(answer.start, 1) : answer.stop] = True  # Nothing predicts the first token.
        return cls(np.array(marked.ids, np.int32), is_answer)

    def cut(self, start: int, end: int) -> "_Sequence":
        return _Sequence(self.ids[start:end], self.is_answer[start:end])

    def fields(self, segment: int) -> NDArray[np.int32]:
        fields = {
            "inputs": self.ids,
            "targets": np.append(self.ids[1:], 0),
            "segments": np.full(len(self.ids), segment),
            "positions": np.arange(len(self.ids)),
            "trained": np.append(self.is_answer[1:], False),
        }
        return np.array([fields[name] for name in EXAMPLE_FIELDS], np.int32)


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Of plain text, as transformers gives them."""
    return [*tokenizer.leading_ids, *tokenizer.encode_marked([text])[0].tolist()] or [tokenizer.start_id]


def prompt_fields(ids: list[int], width: int) -> NDArray[np.int32]:
    """The padding comes first, so that all rows write their next token at the same place."""
    return np.pad(_Sequence.of(Marked(ids, [])).fields(1), ((0, 0), (width - len(ids), 0)))


class ExampleMaker:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._recipe, self._tokenizer, self._chat = recipe, tokenizer, Chat(tokenizer)
        self._limit = recipe.data.sequence_length

    def __call__(self, record: Record, tally: Counter[str]) -> Example | None:
        """None for one that is counted and left out."""
        if self._recipe.has_rollouts:
            return self._prompt(record, tally)
        return (self._pair if self._recipe.task in PAIR_TASKS else self._answer)(record, tally)

    def _answer(self, record: Record, tally: Counter[str]) -> Example | None:
        marked = self._marked(*columns.demonstration(record), record)
        whole = _Sequence.of(marked)
        if not whole.is_answer[: self._limit].any():
            tally[CUT_OFF] += 1
            return None
        tally.update([TRUNCATED] * whole.is_answer[self._limit :].any().item())
        return Example(whole.cut(0, self._limit).fields(1), _identity(marked.ids, marked.answers[-1].start))

    def _pair(self, record: Record, tally: Counter[str]) -> Example | None:
        """Both keep the same end of the prompt: half of the limit, or more if the answers leave room."""
        prompt, *answers = columns.preference(record)
        if answers[0] == answers[1]:
            tally[IDENTICAL] += 1
            return None
        marked = [self._marked(prompt, answer, record) for answer in answers]
        # Each ends where a completion of the model's own would.
        sides = [_Sequence.of(each).cut(0, each.answers[-1].stop) for each in marked]
        given = min(common_length(marked[0].ids, marked[1].ids), *(each.answers[0].start for each in marked))
        longest = max(len(side.ids) for side in sides)
        start = given - min(given, max(self._limit - (longest - given), self._limit // 2))
        chosen, rejected = (side.cut(start, start + self._limit) for side in sides)
        if np.array_equal(chosen.ids, rejected.ids) or not (
            chosen.is_answer[1:].any() and rejected.is_answer[1:].any()
        ):
            tally[CUT_OFF if longest > self._limit else IDENTICAL] += 1
            return None
        tally.update([TRUNCATED] * (longest > self._limit))
        return Example(np.hstack([chosen.fields(1), rejected.fields(2)]), _identity(marked[0].ids, given))

    def _prompt(self, record: Record, tally: Counter[str]) -> Example | None:
        prompt, width = columns.question(record), self._recipe.input_length
        if not prompt:
            raise BadRecord("the prompt is empty")
        if isinstance(prompt, str):
            ids = prompt_ids(self._tokenizer, prompt)
        else:
            ids = self._chat.prompt(prompt, columns.template_variables(record))
        if len(ids) > width:
            tally[CUT_OFF] += 1
            return None
        return Example(prompt_fields(ids, width), _identity(ids, len(ids)), {**record, "prompt": prompt})

    def _marked(self, given: Text, answer: Text, record: Record) -> Marked:
        if isinstance(given, list) and isinstance(answer, list):
            marked = self._chat.whole(given + answer, len(given), columns.template_variables(record))
        else:
            # Together, because a token may lie across the edge.
            ids = prompt_ids(self._tokenizer, f"{given}{answer}")
            start = common_length(prompt_ids(self._tokenizer, str(given)), ids)
            ids = ids if start else [self._tokenizer.start_id, *ids]
            ids += [self._tokenizer.end_id] * (ids[-1] != self._tokenizer.end_id or len(ids) == max(start, 1))
            marked = Marked(ids, [range(max(start, 1), len(ids))])
        if not marked.answers:
            raise BadRecord("there is no answer of the assistant's to train on")
        return marked


def _identity(ids: list[int], prompt_length: int) -> str:
    return str(ids[:prompt_length] if prompt_length >= _SHORTEST_TELLING_PROMPT else ids)
