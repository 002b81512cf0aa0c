"""Render a chat so that each answer is whole and follows all that it answers, and find those answers.

One text serves wherever the template allows that. Many templates hide the reasoning of earlier answers, and
some move the system message. An answer that would lose something gets a text of its own, which ends with it.
"""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainer.data.formats.reader import BadRecord, Inexpressible
from trainer.data.tokenization.marks import Kind, MarkedChat, MarkedText, Part
from trainer.data.tokenization.template import (
    ASSISTANT,
    DEVELOPER,
    END_THINK,
    REASONING,
    SYSTEM,
    THINK,
    TOOL,
    USER,
    Message,
    Template,
    TemplateRefusal,
    Variables,
)

MAX_MESSAGES = 2000  # If each answer needs a text of its own, the time grows with the square of this.
# A model that generates a later answer does not see these either.
_MAY_BE_FORGOTTEN = (Kind.REASONING, Kind.REMARK, Kind.BLANK)
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
_EMPTY_THINK_BLOCK = re.compile(rf"(\s*({THINK})?\s*{END_THINK})?")
_OTHER_TEMPLATE = "Set chat_template to a Jinja file that renders it, or to `plain`."
_HINTS = {
    Kind.REASONING: "Turn thinking on in chat_template_kwargs, if the template has such a variable, or move "
    f"the reasoning into the content with a transform. {_OTHER_TEMPLATE}",
    Kind.SYSTEM: f"Move it into the first user's message with a transform. {_OTHER_TEMPLATE}",
}


class AnsweredText(NamedTuple):
    text: str
    answers: list[range]  # the places of each answer's characters, with the token that ends it


class Enders(NamedTuple):
    """These patterns find the spellings of tokens."""

    stop: re.Pattern[str]
    special: re.Pattern[str]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[type-var, list-item]  # noqa: RUF071


def shared_start(first: str, second: str) -> str:
    """Two different tags share nothing, though both begin with a bracket."""
    return _UNFINISHED_TAG.sub("", first[: common_length(first, second)])


class Conversation:
    def __init__(
        self, template: Template, messages: list[Message], variables: Variables, enders: Enders
    ) -> None:
        if len(messages) > MAX_MESSAGES:
            raise BadRecord(f"a chat has more than the limit of {MAX_MESSAGES:,} messages", "Split it.")
        self._template, self._variables, self._enders = template, variables, enders
        self._messages = template.dialect.spell(messages)
        self._texts: dict[tuple[int, bool], str] = {}
        self._roles = [message["role"] for message in self._messages]

    def prompt(self) -> str:
        """Return the text up to where the assistant writes. It goes on with a last answer of its own."""
        count, is_open = len(self._roles), self._roles[-1:] != [ASSISTANT]
        self._mark(count, is_open=is_open)
        text = self._ending_with(count if is_open else count - 1, self._shown(count, is_open=is_open))
        return text.text if is_open or not text.marks else text.text[: text.marks[-1][0]]

    def answered(self, turns: list[int]) -> Iterator[AnsweredText]:
        """Each of these turns is an answer in one of the texts. The longest text comes first."""
        count = len(self._roles)
        self._mark(count, is_open=False)
        while turns:
            shown = self._shown(count)
            losses = self._losses(shown, count)
            if turns[-1] == count - 1 and turns[-1] in losses:
                shown = self._ending_with(turns[-1], shown)
                losses = self._losses(shown, count)
            if turns[-1] not in losses:
                yield self._with_answers(shown, [turn for turn in turns if turn not in losses], count)
                turns = [turn for turn in turns if turn in losses]
            count = turns[-1] + 1 if turns else 0

    def _mark(self, count: int, *, is_open: bool) -> None:
        self._marked = MarkedChat(self._messages, self._variables.get("tools"), self._text(count, is_open))
        self._marked_variables = {
            **self._variables,
            **({"tools": tools} if (tools := self._marked.tools) else {}),
        }

    def _text(self, count: int, is_open: bool) -> str:
        if (count, is_open) not in self._texts:
            try:
                text = self._template.render(self._messages[:count], self._variables, is_open=is_open)
            except TemplateRefusal as refusal:
                raise self._explained(refusal, self._messages[:count]) from None
            self._texts[count, is_open] = text
        return self._texts[count, is_open]

    def _shown(self, count: int, *, is_open: bool = False) -> MarkedText:
        """Render the first `count` messages."""
        text = self._text(count, is_open)
        marked = self._template.render(self._marked.messages[:count], self._marked_variables, is_open=is_open)
        return self._marked.read(marked).moved_to(text)

    def _losses(self, shown: MarkedText, count: int) -> dict[int, Kind]:
        """For each answer, and for the one to come, return a part that is missing or on its wrong side."""
        places, losses = shown.places, {}

        def reach(part: Part) -> tuple[float, Kind]:
            return max(places.get(mark, math.inf) for mark in part.marks), part.kind

        starts = self._starts(shown, count)
        context = max(map(reach, self._marked.tool_parts), default=(0, Kind.BLANK))
        for turn, parts in enumerate(self._marked.parts[:count]):
            if self._roles[turn] == ASSISTANT:
                own = max((reach(part) for part in parts if part.kind != Kind.BLANK), default=(0, Kind.BLANK))
                if context[0] > min(self._places(shown, turn), default=len(shown.text)):
                    losses[turn] = context[1]
                elif own[0] > starts[turn + 1]:
                    losses[turn] = own[1]
            context = max([context, *(reach(part) for part in parts if part.kind not in _MAY_BE_FORGOTTEN)])
        return losses | ({count: context[1]} if context[0] == math.inf else {})

    def _ending_with(self, turn: int, shown: MarkedText) -> MarkedText:
        """Put what `shown` loses of its last turn back, from the prompt that the model would be given."""
        count = min(turn + 1, len(self._roles))
        if (lost := self._losses(shown, count).get(turn)) is None:
            return shown
        # Mistral's older templates show the system message only while a user's message is the last.
        after_question = self._last(USER, turn) + 1
        for first in dict.fromkeys([turn, after_question]):
            if 0 < first < count and self._roles[first] == ASSISTANT:
                with contextlib.suppress(BadRecord):
                    prompt, rest = self._shown(first, is_open=True), self._turns_since(first, shown)
                    spliced = prompt + (self._with_reasoning(turn, prompt, rest) if first == turn else rest)
                    if turn not in (losses := self._losses(spliced, count)):
                        return spliced
                    lost = losses[turn]
        raise self._cannot_express(lost)

    def _turns_since(self, turn: int, shown: MarkedText) -> MarkedText:
        if places := self._places(shown, turn):
            return shown.since(self._start(shown, turn, min(places)))
        raise self._cannot_express(Kind.ANSWER)

    def _with_reasoning(self, turn: int, prompt: MarkedText, rest: MarkedText) -> MarkedText:
        """DeepSeek-R1's templates remove the think block that the model writes, even from the last turn."""
        message, opened = self._marked.messages[turn], prompt.text.rstrip()
        parts = [part for part in self._marked.parts[turn] if part.kind == Kind.REASONING]
        is_lost = bool(parts) and parts[0].marks[0] not in rest.places
        if not (is_lost and self._template.knows_think_tags) or opened.endswith(END_THINK):
            return rest
        if REASONING in message:
            block, gap = f"{THINK}\n{message[REASONING].strip()}\n{END_THINK}", "\n\n"
        else:
            block, gap = message["content"].rpartition(END_THINK)[0] + END_THINK, ""
        if opened.endswith(THINK):
            block = block.lstrip().removeprefix(THINK).removeprefix(prompt.text[len(opened) :])
        empty = _EMPTY_THINK_BLOCK.match(rest.text)
        rest = rest.since(empty.end() if empty else 0)
        return self._marked.read(block + gap * (not rest.text[:1].isspace())) + rest

    def _with_answers(self, shown: MarkedText, turns: list[int], count: int) -> AnsweredText:
        text, starts, answers, end = shown.text, self._starts(shown, count), [], 0
        # An answer that directly follows another may not begin before that one has ended.
        for turn in sorted({*turns, *(turn - 1 for turn in turns if turn)}):
            if self._roles[turn] == ASSISTANT and (places := self._places(shown, turn)):
                start, last = max(self._start(shown, turn, min(places)), end), max(places)
                ending = self._ending(turn, text[last : starts[turn + 1]], is_last=turn == count - 1)
                end = last + len(ending)
                text = text if text.startswith(ending, last) else text[:last] + ending
                answers += [range(start, end)] * (turn in turns)
        return AnsweredText(text, answers)

    def _start(self, shown: MarkedText, turn: int, first: int) -> int:
        """The model writes all that follows its prompt, such as the tag before a tool call."""
        own = self._marked.parts[turn][0].marks.start
        before = max((place for place, mark in shown.marks if place <= first and mark < own), default=0)
        if (tail := self._tail(turn, [], is_open=True)) is None:
            return first
        return before + len(shared_start(shown.text[before:first], tail))

    def _ending(self, turn: int, rest: str, *, is_last: bool) -> str:
        """Of what follows an answer's last mark, return all up to the token that ends the turn."""
        stop, special = self._enders
        if found := stop.search(rest):
            return rest[: found.end()]
        message = self._marked.messages[turn]
        closing = shared_start(rest, self._tail(turn, [message]) or "").rstrip()
        if any(each.end() == len(closing) for each in special.finditer(closing)):
            return closing
        if is_last:  # In GLM's templates, the first token of the next message ends a turn.
            following = {"role": TOOL if message.get("tool_calls") else USER, "content": ""}
            rest = self._tail(turn, [message, following]) or rest
        found = special.match(rest, len(rest) - len(rest[len(closing) :].lstrip()))
        return rest[: found.end()] if found and rest.startswith(closing) else closing

    def _tail(self, turn: int, added: list[Message], *, is_open: bool = False) -> str | None:
        """Return what the template writes after the last part of a chat that has `added` as this turn.

        The latest exchange decides that. To render all before each turn would take quadratic time.
        """
        messages, question = self._marked.messages, self._last(USER, turn)
        kept = [0] * (self._roles[0] in (SYSTEM, DEVELOPER) and question > 0) + [question] * (question >= 0)
        kept += range(max(self._last(ASSISTANT, turn), question + 1) if question >= 0 else 0, turn)
        for chat in ([messages[each] for each in kept], messages[:turn]):
            if text := self._template.attempt(chat + added, self._marked_variables, is_open=is_open):
                return self._marked.read(text).tail
        return None

    def _starts(self, shown: MarkedText, count: int) -> list[int]:
        """For each turn, and for the end, return where the first part of it or of any later turn stands."""
        end = len(shown.text)
        own = (min(self._places(shown, turn), default=end) for turn in reversed(range(count)))
        return [*itertools.accumulate(own, min, initial=end)][::-1]

    def _places(self, shown: MarkedText, turn: int) -> list[int]:
        marks = (mark for part in self._marked.parts[turn] for mark in part.marks)
        return [shown.places[mark] for mark in marks if mark in shown.places]

    def _last(self, role: str, before: int) -> int:
        return next((turn for turn in reversed(range(before)) if self._roles[turn] == role), -1)

    def _explained(self, refusal: TemplateRefusal, messages: list[Message]) -> BadRecord:
        """Blame the part without which the template takes the chat."""
        talk = [each for each in messages if each["role"] != TOOL and not each.get("tool_calls")]
        unprompted = [each for each in talk if each["role"] not in (SYSTEM, DEVELOPER)]
        for kind, more, fewer in ((Kind.CALL, messages, talk), (Kind.SYSTEM, talk, unprompted)):
            if len(fewer) < len(more) and self._template.attempt(fewer, self._variables):
                return self._cannot_express(kind, f", and says: {refusal.reason}")
        return refusal

    def _cannot_express(self, kind: Kind, detail: str = "") -> BadRecord:
        return Inexpressible(
            f"{self._template.name} cannot express {kind} in this chat{detail}",
            _HINTS.get(kind, _OTHER_TEMPLATE),
        )
