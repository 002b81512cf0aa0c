"""Turn a chat into token ids with the tokenizer's template, and find the assistant's tokens among them."""

import bisect
import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from trainer.data.formats.reader import is_unicode, not_utf8
from trainer.data.tokenization.conversation import (
    AnsweredText,
    Conversation,
    EndPatterns,
    common_length,
    shared_start,
)
from trainer.data.tokenization.template import ASSISTANT, USER, ChatTemplate, Message, Variables
from trainer.data.tokenization.tokenizer import MAX_STOP_IDS, Tokenizer
from trainer.spec.errors import RequestError

_SENTINEL = "\ue000\ue001"  # from the private-use area, so that no template changes it


class AnsweredIds(NamedTuple):
    ids: list[int]
    answers: list[range]  # the indices of each answer's tokens, with the one that ends it


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._templates: dict[str, ChatTemplate] = {}

    def prompt(self, messages: list[Message], variables: Variables | None = None) -> list[int]:
        """Return the ids up to where the assistant writes."""
        return self._encode([self._conversation(messages, variables or {}).prompt()])[0]

    def answered(
        self, messages: list[Message], turns: list[int], variables: Variables | None = None
    ) -> list[AnsweredIds]:
        """Tokenize the whole chat, and a shorter chat for any of `turns` that the template cuts short."""
        return list(map(self._with_ids, self._conversation(messages, variables or {}).answered(turns)))

    def render(
        self, messages: list[Message], variables: Variables | None = None, *, is_open: bool = False
    ) -> str:
        """Return just what the template gives, with no check that it is complete."""
        return self._template(variables or {}).render(messages, variables or {}, is_open=is_open)

    def stop_ids(self) -> list[int]:
        """Return exactly MAX_STOP_IDS ids, including the end of a turn, which a base model's files omit."""
        ids = list(self._tokenizer.stop_ids)
        with contextlib.suppress(RequestError):
            ids[:0] = self._end_of_turn()
        return (list(dict.fromkeys(ids)) * MAX_STOP_IDS)[:MAX_STOP_IDS]

    def check_has_template(self) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError(
                "The tokenizer has no chat template.",
                hint="Start from an instruct model, or set chat_template to a Jinja file or to `plain`.",
            )
        return self._tokenizer.chat_template

    def _template(self, variables: Variables) -> ChatTemplate:
        tokenizer = self._tokenizer
        defaults = {**tokenizer.special_by_name, **tokenizer.template_variables}
        tool_template = tokenizer.tool_template if variables.get("tools") or defaults.get("tools") else None
        source = tool_template or self.check_has_template()
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, tokenizer.template_name, defaults)
        return self._templates[source]

    def _conversation(self, messages: list[Message], variables: Variables) -> Conversation:
        return Conversation(self._template(variables), messages, variables, self._end_patterns)

    @functools.cached_property
    def _end_patterns(self) -> EndPatterns:
        def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
            return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")

        tokenizer = self._tokenizer
        stops = {tokenizer.text_with_special([token]).strip() for token in self.stop_ids()} - {""}
        return EndPatterns(any_of(stops), any_of(tokenizer.special_tokens.values()))

    def _end_of_turn(self) -> list[int]:
        """Find the special token that follows every answer, or else a last one, or else an earlier one."""
        question, template = {"role": USER, "content": "a"}, self._template({})
        exchange = [question, {"role": ASSISTANT, "content": _SENTINEL}]
        last, inner = (
            template.attempt(chat, {}).partition(_SENTINEL)[2] for chat in (exchange, [*exchange, question])
        )
        for ids in self._encode([shared_start(last, inner), last, inner]):
            stops = [token for token in ids if token in self._tokenizer.stop_ids]
            if candidates := stops or [token for token in ids if token in self._tokenizer.special_tokens]:
                return candidates[:1]
        return []

    def _with_ids(self, answered: AnsweredText) -> AnsweredIds:
        """Tokenize, and locate the answers. A token that straddles an answer's edge counts as part of it."""
        text = answered.text
        (ids,) = self._encode([text])
        anchors = self._anchors(text, ids)
        edges = [edge for answer in answered.answers for edge in (answer.start, answer.stop)]
        before = [anchors[max(bisect.bisect_left(anchors, (edge,)) - 1, 0)] for edge in edges]
        pieces = self._encode([text[place:edge] for (place, _), edge in zip(before, edges, strict=True)])
        bounds = [self._token_at(ids, at, piece) for (_, at), piece in zip(before, pieces, strict=True)]
        answers = (
            range(first, last + 1 if is_cut else last)
            for (first, _), (last, is_cut) in zip(bounds[::2], bounds[1::2], strict=True)
        )
        return AnsweredIds(ids, list(filter(None, answers)))

    def _token_at(self, ids: list[int], index: int, piece: list[int]) -> tuple[int, bool]:
        """The text of `piece` begins at `index`. Return where it ends, and whether that is inside a token."""
        shared = common_length(piece, ids[index : index + len(piece)])
        decode, start = self._tokenizer.text_with_special, index + shared
        end, rest = start, decode(piece[shared:])
        # Later text may change how this text's end is tokenized, such as by splitting two line breaks.
        while rest and end < len(ids) and rest.startswith(decode(ids[start : end + 1])):
            end += 1
        is_unfinished = shared < len(piece) and (end == start or decode(ids[start:end]) != rest)
        return end, end < len(ids) and is_unfinished

    def _anchors(self, text: str, ids: list[int]) -> list[tuple[int, int]]:
        """Return each special token's place in the text and in the ids. Tokenizing starts afresh there."""
        special = self._tokenizer.special_tokens
        occurrences = [(index, special[token]) for index, token in enumerate(ids) if token in special]
        counts = Counter(spelling for _, spelling in occurrences)
        reliable = {spelling for spelling, count in counts.items() if text.count(spelling) == count}
        anchors, place = [(0, 0)], 0
        for index, spelling in occurrences:
            if spelling in reliable:
                anchors.append((text.index(spelling, place), index))
                place = anchors[-1][0] + len(spelling)
        return anchors

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not all(map(is_unicode, texts)):
            raise not_utf8()
        return [ids.tolist() for ids in self._tokenizer.encode_with_special(texts)]
