"""Encode a chat, a prompt with its completion, or pre-rendered text. Only the answers are targets."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import BadRecord
from trainer.data.stream.corpus import Example
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.post_training import CUT_OFF, TRUNCATED
from trainer.tasks.encodings.cells import as_flag, as_list, as_text, parsed
from trainer.tasks.encodings.columns import Columns, Exchange, has_question, read_exchange
from trainer.tasks.encodings.examples import ExampleEncoding, TokenSequence, identity_of, prompt_ids


class AnswerEncoding(ExampleEncoding):
    def _read(self, columns: Columns) -> Exchange | TokenSequence | str:
        rendered = None if has_question(columns) else read_rendered(columns, self.tokenizer)
        return read_exchange(columns, answers=1) if rendered is None else rendered

    def _examples(self, columns: Columns, tally: Counter[str]) -> list[Example]:
        content = self._read(columns)
        if isinstance(content, TokenSequence):
            sequences, identity = (
                [content],
                identity_of(content.ids.tolist(), int(content.is_answer.argmax())),
            )
        else:
            if isinstance(content, str):
                answered = [self._ended(prompt_ids(self.tokenizer, content), 1)]
            else:
                answered = self._tokenize(content, *content.answers)
            sequences = list(map(TokenSequence.of, answered))
            identity = identity_of(answered[0].ids, answered[0].answers[-1].start)
        kept = [whole for whole in sequences if whole.is_answer[: self._limit].any()]
        tally.update([CUT_OFF] * (len(sequences) - len(kept)))
        tally.update(TRUNCATED for whole in kept if whole.is_answer[self._limit :].any())
        return [Example(whole.cut(0, self._limit).fields(1), identity) for whole in kept]


ENCODING = AnswerEncoding


_IGNORED = -100  # the label of a token that is no target


def read_rendered(columns: Columns, tokenizer: Tokenizer) -> TokenSequence | str | None:
    """Read a record that is already text or token ids. Return None if it has no such column."""
    match columns.first("input_ids", "segments", "text"):
        case None:
            return None
        case "text":
            if not (text := columns.text("text")).strip():
                raise BadRecord("the text is empty")
            return text
        case "input_ids":
            ids, is_answer = _labelled_ids(columns, tokenizer.vocab_size)
        case _:
            ids, is_answer = _segments(columns, tokenizer)
    is_answer[:1] = False  # Nothing predicts the first token.
    if not is_answer.any():
        raise BadRecord("no token after the first has a label to train on")
    return TokenSequence(ids.astype(np.int32), is_answer)


def _labelled_ids(columns: Columns, vocab_size: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    ids = _integers(columns, "input_ids")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise BadRecord(
            f"'input_ids' has {outside[0]}, and the tokenizer has {vocab_size:,} tokens",
            "Name the tokenizer that made these ids.",
        )
    keys = filter(columns.first, ("labels", "completion_mask", "assistant_masks", "attention_mask"))
    masks = {key: _integers(columns, key) for key in keys}
    for key, values in masks.items():
        if len(values) != len(ids):
            raise BadRecord(f"'{key}' has {len(values):,} values, and 'input_ids' has {len(ids):,}")
    labels, is_there = masks.pop("labels", ids), masks.get("attention_mask", np.ones_like(ids)) != 0
    is_answer = np.all([labels != _IGNORED, *masks.values()], axis=0)
    if (labels != ids)[is_answer].any():
        raise BadRecord(
            f"a label is neither {_IGNORED} nor the id in its own place",
            "Do not shift the labels, since the trainer does that.",
        )
    return ids[is_there], is_answer[is_there]


def _integers(columns: Columns, key: str) -> NDArray[np.int64]:
    cell = columns.take(key)
    values = parsed(cell)
    if not (
        isinstance(values, list | np.ndarray)
        and all(isinstance(value, int | np.integer) and abs(int(value)) < 2**62 for value in values)
    ):
        raise BadRecord(f"'{key}' is {cell!r:.40}, not a list of whole numbers")
    return np.array(values, np.int64)


def _segments(columns: Columns, tokenizer: Tokenizer) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Tokenize each segment separately and add no special token, as Axolotl does."""
    segments = as_list(columns.take("segments"), "segments", "texts with labels")
    if not (segments and all(isinstance(part, Mapping) for part in segments)):
        raise BadRecord(f"'segments' is {segments!r:.40}, not a list of texts with labels")
    pieces = tokenizer.encode_with_special([as_text(part.get("text"), "text") for part in segments])
    labels = [as_flag(part.get("label"), "label") for part in segments]
    return np.concatenate(pieces, dtype=np.int64), np.repeat(labels, list(map(len, pieces)))
