"""Render a chat for training, and locate its answers. Each must be whole, and follow all of its context.

One text is used wherever the template allows that. But many templates hide the reasoning of earlier answers,
and some move the system message. An answer that would lose something gets its own text, which ends with it.
"""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainer.data.formats.reader import BadRecord, TemplateLimitation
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
    ChatTemplate,
    Message,
    TemplateRefusal,
    Variables,
)

MAX_MESSAGES = 2000  # If each answer needs a text of its own, the time grows with the square of this.
# A later answer does not need these parts as context, since a model that generates it would not see them.
_OPTIONAL_CONTEXT = (Kind.REASONING, Kind.REMARK, Kind.BLANK)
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
    answers: list[range]  # the indices of each answer's characters, with the token that ends it


class EndPatterns(NamedTuple):
    """These patterns match the text of the stop tokens, and of all special tokens."""

    stop: re.Pattern[str]
    special: re.Pattern[str]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[type-var, list-item]  # noqa: RUF071


def shared_start(first: str, second: str) -> str:
    """Return the common prefix, less any partial tag, since different tags begin with the same bracket."""
    return _UNFINISHED_TAG.sub("", first[: common_length(first, second)])


class Conversation:
    def __init__(
        self, template: ChatTemplate, messages: list[Message], variables: Variables, end_patterns: EndPatterns
    ) -> None:
        if len(messages) > MAX_MESSAGES:
            raise BadRecord(f"a chat has more than the limit of {MAX_MESSAGES:,} messages", "Split it.")
        self._template, self._variables, self._end_patterns = template, variables, end_patterns
        self._messages = template.dialect.adapt(messages)
        self._texts: dict[tuple[int, bool], str] = {}
        self._roles = [message["role"] for message in self._messages]

    def prompt(self) -> str:
        """Return the text up to where the assistant writes. A final answer is left open, to be continued."""
        count, is_open = len(self._roles), self._roles[-1:] != [ASSISTANT]
        self._mark(count, is_open=is_open)
        text = self._ending_with(count if is_open else count - 1, self._render_marked(count, is_open=is_open))
        return text.text if is_open or not text.marks else text.text[: text.marks[-1][0]]

    def answered(self, turns: list[int]) -> Iterator[AnsweredText]:
        """Yield texts, the longest first, so that each of these turns is an answer in one of them."""
        count = len(self._roles)
        self._mark(count, is_open=False)
        while turns:
            rendered = self._render_marked(count)
            lost_parts = self._lost_parts(rendered, count)
            if turns[-1] == count - 1 and turns[-1] in lost_parts:
                rendered = self._ending_with(turns[-1], rendered)
                lost_parts = self._lost_parts(rendered, count)
            if turns[-1] not in lost_parts:
                yield self._with_answers(rendered, [turn for turn in turns if turn not in lost_parts], count)
                turns = [turn for turn in turns if turn in lost_parts]
            count = turns[-1] + 1 if turns else 0

    def _mark(self, count: int, *, is_open: bool) -> None:
        self._marked = MarkedChat(self._messages, self._variables.get("tools"), self._text(count, is_open))
        self._marked_variables = dict(self._variables)
        if self._marked.tools:
            self._marked_variables["tools"] = self._marked.tools

    def _text(self, count: int, is_open: bool) -> str:
        if (count, is_open) not in self._texts:
            try:
                text = self._template.render(self._messages[:count], self._variables, is_open=is_open)
            except TemplateRefusal as refusal:
                raise self._explained(refusal, self._messages[:count]) from None
            self._texts[count, is_open] = text
        return self._texts[count, is_open]

    def _render_marked(self, count: int, *, is_open: bool = False) -> MarkedText:
        text = self._text(count, is_open)
        marked = self._template.render(self._marked.messages[:count], self._marked_variables, is_open=is_open)
        return self._marked.read(marked).moved_to(text)

    def _lost_parts(self, rendered: MarkedText, count: int) -> dict[int, Kind]:
        """Map each answer's turn to the kind of a part that is missing or misplaced for it.

        Its context must precede it, and its own parts the next turn. The key `count` is for the next answer.
        """
        places, lost_parts = rendered.places, {}

        def last_place(part: Part) -> tuple[float, Kind]:
            return max(places.get(mark, math.inf) for mark in part.marks), part.kind

        starts = self._starts(rendered, count)
        context = max(map(last_place, self._marked.tool_parts), default=(0, Kind.BLANK))
        for turn, parts in enumerate(self._marked.parts[:count]):
            if self._roles[turn] == ASSISTANT:
                ends = (last_place(part) for part in parts if part.kind != Kind.BLANK)
                answer = max(ends, default=(0, Kind.BLANK))
                if context[0] > min(self._places(rendered, turn), default=len(rendered.text)):
                    lost_parts[turn] = context[1]
                elif answer[0] > starts[turn + 1]:
                    lost_parts[turn] = answer[1]
            needed = (last_place(part) for part in parts if part.kind not in _OPTIONAL_CONTEXT)
            context = max([context, *needed])
        return lost_parts | ({count: context[1]} if context[0] == math.inf else {})

    def _ending_with(self, turn: int, rendered: MarkedText) -> MarkedText:
        """Restore what `rendered` drops for its last turn, by splicing in the model's generation prompt."""
        count = min(turn + 1, len(self._roles))
        if (lost := self._lost_parts(rendered, count).get(turn)) is None:
            return rendered
        # Mistral's older templates show the system message only while a user's message is the last.
        after_question = self._last(USER, turn) + 1
        for first in dict.fromkeys([turn, after_question]):
            if 0 < first < count and self._roles[first] == ASSISTANT:
                with contextlib.suppress(BadRecord):
                    prompt = self._render_marked(first, is_open=True)
                    rest = self._turns_since(first, rendered)
                    if first == turn:
                        rest = self._with_reasoning(turn, prompt, rest)
                    spliced = prompt + rest
                    if turn not in (lost_parts := self._lost_parts(spliced, count)):
                        return spliced
                    lost = lost_parts[turn]
        raise self._cannot_express(lost)

    def _turns_since(self, turn: int, rendered: MarkedText) -> MarkedText:
        if places := self._places(rendered, turn):
            return rendered.since(self._start(rendered, turn, min(places)))
        raise self._cannot_express(Kind.ANSWER)

    def _with_reasoning(self, turn: int, prompt: MarkedText, rest: MarkedText) -> MarkedText:
        """Restore the think block, which DeepSeek-R1's templates remove even from the last turn."""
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
        return self._marked.read(block if rest.text[:1].isspace() else block + gap) + rest

    def _with_answers(self, rendered: MarkedText, turns: list[int], count: int) -> AnsweredText:
        text, starts, answers, end = rendered.text, self._starts(rendered, count), [], 0
        # An answer that directly follows another may not begin before that one has ended.
        for turn in sorted({*turns, *(turn - 1 for turn in turns if turn)}):
            if self._roles[turn] == ASSISTANT and (places := self._places(rendered, turn)):
                start, last = max(self._start(rendered, turn, min(places)), end), max(places)
                ending = self._ending(turn, text[last : starts[turn + 1]], is_last=turn == count - 1)
                end = last + len(ending)
                text = text if text.startswith(ending, last) else text[:last] + ending
                if turn in turns:
                    answers.append(range(start, end))
        return AnsweredText(text, answers)

    def _start(self, rendered: MarkedText, turn: int, first: int) -> int:
        """Find where an answer starts: right after its prompt, so that it includes a tool call's tag."""
        first_mark = self._marked.parts[turn][0].marks.start
        earlier = (place for place, mark in rendered.marks if place <= first and mark < first_mark)
        before = max(earlier, default=0)
        if (tail := self._tail(turn, [], is_open=True)) is None:
            return first
        return before + len(shared_start(rendered.text[before:first], tail))

    def _ending(self, turn: int, rest: str, *, is_last: bool) -> str:
        """Return the start of `rest`, which follows an answer's last mark, through the end-of-turn token."""
        stop, special = self._end_patterns
        if match := stop.search(rest):
            return rest[: match.end()]
        message = self._marked.messages[turn]
        closing = shared_start(rest, self._tail(turn, [message]) or "").rstrip()
        if any(token.end() == len(closing) for token in special.finditer(closing)):
            return closing
        if is_last:  # In GLM's templates, the first token of the next message ends a turn.
            following = {"role": TOOL if message.get("tool_calls") else USER, "content": ""}
            rest = self._tail(turn, [message, following]) or rest
        match = special.match(rest, len(rest) - len(rest[len(closing) :].lstrip()))
        return rest[: match.end()] if match and rest.startswith(closing) else closing

    def _tail(self, turn: int, added: list[Message], *, is_open: bool = False) -> str | None:
        """Return what the template writes after the last part of a chat that has `added` as this turn.

        Only the latest exchange is rendered, since rendering the whole chat for each turn is quadratic.
        """
        messages, question = self._marked.messages, self._last(USER, turn)
        kept = [0] if question > 0 and self._roles[0] in (SYSTEM, DEVELOPER) else []
        latest = max(self._last(ASSISTANT, turn), question + 1)
        kept += [question, *range(latest, turn)] if question >= 0 else range(turn)
        for chat in ([messages[index] for index in kept], messages[:turn]):
            if text := self._template.attempt(chat + added, self._marked_variables, is_open=is_open):
                return self._marked.read(text).tail
        return None

    def _starts(self, rendered: MarkedText, count: int) -> list[int]:
        """Return where each turn starts, or where a later turn does if that is earlier, and the end."""
        end = len(rendered.text)
        firsts = (min(self._places(rendered, turn), default=end) for turn in reversed(range(count)))
        return [*itertools.accumulate(firsts, min, initial=end)][::-1]

    def _places(self, rendered: MarkedText, turn: int) -> list[int]:
        marks = (mark for part in self._marked.parts[turn] for mark in part.marks)
        return [rendered.places[mark] for mark in marks if mark in rendered.places]

    def _last(self, role: str, before: int) -> int:
        return next((turn for turn in reversed(range(before)) if self._roles[turn] == role), -1)

    def _explained(self, refusal: TemplateRefusal, messages: list[Message]) -> BadRecord:
        """Blame tool calls or the system message, if the template accepts the chat without them."""
        talk = [message for message in messages if message["role"] != TOOL and not message.get("tool_calls")]
        unprompted = [message for message in talk if message["role"] not in (SYSTEM, DEVELOPER)]
        for kind, more, fewer in ((Kind.CALL, messages, talk), (Kind.SYSTEM, talk, unprompted)):
            if len(fewer) < len(more) and self._template.attempt(fewer, self._variables):
                return self._cannot_express(kind, f", and says: {refusal.reason}")
        return refusal

    def _cannot_express(self, kind: Kind, detail: str = "") -> BadRecord:
        return TemplateLimitation(
            f"{self._template.name} cannot express {kind} in this chat{detail}",
            _HINTS.get(kind, _OTHER_TEMPLATE),
        )
