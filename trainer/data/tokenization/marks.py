"""Mark the parts of a chat, so that a template's output shows which of them it keeps, and where.

A mark is a number inside each end of a part's text. Digits survive trimming, escaping and changes of case.
"""

import bisect
import difflib
import enum
import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.data.tokenization.template import (
    ASSISTANT,
    DEVELOPER,
    END_THINK,
    REASONING,
    REASONING_KEYS,
    SYSTEM,
    THINK,
    USER,
    Message,
)

_DIGITS = 7  # in a mark, after the prefix
_THINK_TAGS = re.compile(f"({THINK}|{END_THINK})")
# Qwen's templates tell a tool's result from a user's question by the tags at its ends.
_IN_TAGS = re.compile(r"(\s*<tool_response>)(.*)(</tool_response>\s*)", re.DOTALL)


class Kind(enum.StrEnum):
    """Each value names that kind of part in a message to the user."""

    TOOLS = "the list of tools"
    SYSTEM = "a system message"
    QUESTION = "a user's message"
    ANSWER = "an answer"
    REASONING = "the reasoning of an answer"
    CALL = "a tool call"
    REMARK = "the text beside a tool call"
    RESULT = "a tool's result"
    BLANK = "an empty message"


class Part(NamedTuple):
    kind: Kind
    marks: range


@dataclass(frozen=True)
class MarkedText:
    text: str  # without the marks
    marks: list[tuple[int, int]]  # each mark's index in `text`, and its number, from left to right

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """Map each mark to its first index. A template may repeat a function's name above its result."""
        return {number: place for place, number in reversed(self.marks)}

    @property
    def tail(self) -> str:
        return self.text[self.marks[-1][0] :] if self.marks else self.text

    def __add__(self, other: "MarkedText") -> "MarkedText":
        moved = [(place + len(self.text), number) for place, number in other.marks]
        return MarkedText(self.text + other.text, self.marks + moved)

    def since(self, start: int) -> "MarkedText":
        marks = [(place - start, number) for place, number in self.marks if place >= start]
        return MarkedText(self.text[start:], marks)

    def moved_to(self, text: str) -> "MarkedText":
        """Align the marks to the unmarked `text`. It differs if a template compares or measures messages."""
        if text == self.text:
            return MarkedText(text, self.marks)
        words = [re.findall(r"\w+|\W", version) for version in (self.text, text)]
        old, new = ([0, *itertools.accumulate(map(len, side))] for side in words)
        blocks = difflib.SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
        ends = [old[block.a + block.size] for block in blocks]

        def moved(place: int) -> int:
            block = blocks[bisect.bisect_left(ends, place)]
            return new[block.b] + max(place - old[block.a], 0)

        return MarkedText(text, [(moved(place), number) for place, number in self.marks])


class MarkedChat:
    def __init__(self, messages: list[Message], tools: Any, text: str) -> None:
        """`text` is what the template makes of the chat without marks."""
        # Only the first digit is a 9, so digits that stand beside a mark cannot be taken for its start.
        prefixes = (f"9{number:o}" for number in itertools.count(0o1726354017))
        self._prefix = next(prefix for prefix in prefixes if prefix not in text)
        self._count = 0
        self._new_parts: list[Part] = []
        self.tools = [self._mark_function(tool, Kind.TOOLS) for tool in tools] if tools else None
        self.tool_parts = self._new_parts
        self.messages: list[Message] = []
        self.parts: list[list[Part]] = []  # for each message
        for message in messages:
            self._new_parts = []
            self.messages.append(self._mark_message(message))
            self.parts.append(self._new_parts)

    def read(self, rendered: str) -> MarkedText:
        first, *pieces = rendered.split(self._prefix)
        texts = [first, *(piece[_DIGITS:] for piece in pieces)]
        places = itertools.accumulate(map(len, texts))
        numbers = (piece[:_DIGITS] for piece in pieces)
        pairs = zip(places, numbers, strict=False)
        marks = [(place, int(number)) for place, number in pairs if number.isdecimal()]
        return MarkedText("".join(texts), marks)

    def _mark_message(self, original: Message) -> Message:
        message, role, content = dict(original), original["role"], original["content"]
        if role == ASSISTANT:
            if REASONING in message:
                message |= dict.fromkeys(REASONING_KEYS, self._mark(message[REASONING], Kind.REASONING))
            calls = message.get("tool_calls")
            reasoning, tag, answer = (content or "").rpartition(END_THINK)
            content = content and (
                self._mark_between_tags(reasoning, Kind.REASONING)
                + tag
                + self._mark_between_tags(answer, Kind.REMARK if calls else Kind.ANSWER)
            )
            if calls:
                message["tool_calls"] = [self._mark_function(call, Kind.CALL) for call in calls]
        elif role == USER and (tagged := _IN_TAGS.fullmatch(content)):
            content = tagged[1] + self._mark(tagged[2], Kind.RESULT) + tagged[3]
        else:
            kinds = {SYSTEM: Kind.SYSTEM, DEVELOPER: Kind.SYSTEM, USER: Kind.QUESTION}
            content = self._mark(content, kinds.get(role, Kind.RESULT))
        if not self._new_parts and role not in (SYSTEM, DEVELOPER):  # Even an empty turn needs a place.
            (mark,) = self._new_marks(Kind.BLANK, 1)
            if isinstance(content, str):
                content += mark
            else:
                content = {key + mark: value for key, value in content.items()}
        return message | {"content": content}

    def _mark_function(self, function: Message, kind: Kind) -> Message:
        if "function" in function:
            return function | {"function": self._mark_function(function["function"], kind)}
        keys = [key for key in ("name", "arguments") if key in function]
        return function | {key: self._mark(function[key], kind) for key in keys}

    def _mark_between_tags(self, text: str, kind: Kind) -> str:
        pieces = enumerate(_THINK_TAGS.split(text))
        return "".join(piece if number % 2 else self._mark(piece, kind) for number, piece in pieces)

    def _mark(self, value: Any, kind: Kind) -> Any:
        if isinstance(value, Mapping):
            return {key: self._mark(item, kind) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mark(item, kind) for item in value]
        if not (isinstance(value, str) and (core := value.strip())):
            return value
        (opening, closing), start = self._new_marks(kind, 2), len(value) - len(value.lstrip())
        return f"{value[:start]}{opening}{core}{closing}{value[start + len(core) :]}"

    def _new_marks(self, kind: Kind, count: int) -> list[str]:
        marks = range(self._count, self._count + count)
        self._count += count
        self._new_parts.append(Part(kind, marks))
        return [f"{self._prefix}{number:0{_DIGITS}}" for number in marks]
