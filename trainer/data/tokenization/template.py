"""Run a chat template as transformers does, and adapt messages to the form that the template expects."""

import datetime
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.data.formats.reader import BadRecord
from trainer.spec.errors import RequestError

Message = dict[str, Any]
Variables = Mapping[str, Any]

SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL = "system", "developer", "user", "assistant", "tool"
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")  # Each template reads one of these.
THINK, END_THINK = "<think>", "</think>"

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
# Today's date would make a resumed run's batches differ. Llama 3's templates fall back on this one.
_DATE = datetime.date(2024, 7, 26)
_ID_LENGTH = 9  # Mistral's templates take no other.
_PROBE = "7351902468"  # A probe looks for this text in the template's output.


class TemplateRefusal(BadRecord):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} refuses this: {reason}", "Fix the record, or set chat_template to another.")
        self.reason = reason


@dataclass(frozen=True)
class Dialect:
    """These are the points on which templates disagree. The defaults are what transformers documents."""

    no_content: str | None = ""  # the content of a turn that only calls tools
    arguments_are_text: bool = False
    needs_short_ids: bool = False
    results_may_be_objects: bool = False
    knows_developer: bool = True
    adds_think_block: bool = False  # The template adds one even if the content has one.

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted = list(map(self._adapt, messages))
        return _with_short_ids(adapted) if self.needs_short_ids else adapted

    def _adapt(self, original: Message) -> Message:
        message, content = dict(original), original["content"]
        if message["role"] == DEVELOPER and not self.knows_developer:
            message["role"] = SYSTEM
        if not isinstance(content, str):
            if not (self.results_may_be_objects and isinstance(content, Mapping) and content):
                message["content"] = _to_json(content)
        elif self.adds_think_block and message["role"] == ASSISTANT and REASONING not in message:
            reasoning, has_block, answer = content.partition(END_THINK)
            if has_block:
                message |= {REASONING: reasoning.replace(THINK, "", 1).strip(), "content": answer.lstrip()}
        if REASONING in message:
            message |= dict.fromkeys(REASONING_KEYS, message[REASONING])
        if calls := message.get("tool_calls"):
            message["content"] = message["content"] or self.no_content
            if self.arguments_are_text:
                message["tool_calls"] = list(map(_with_arguments_as_text, calls))
        return message


class ChatTemplate:
    def __init__(self, source: str, name: str, defaults: Variables) -> None:
        """`name` is for error messages, such as "the chat template of gpt2"."""
        self.name, self.knows_think_tags = name, END_THINK in source or THINK in source
        self._compiled, self._defaults = _compile(source), {"tools": None, "documents": None, **defaults}

    def render(self, messages: list[Message], variables: Variables, *, is_open: bool = False) -> str:
        context = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": is_open}
        try:
            return self._compiled.render(context)
        except Exception as error:  # A template can raise any exception.
            raise TemplateRefusal(self.name, f"{error!s:.200}".rstrip(".")) from None

    def attempt(self, messages: list[Message], variables: Variables, *, is_open: bool = False) -> str:
        """Render the chat, or return "" if the template refuses it."""
        try:
            return self.render(messages, variables, is_open=is_open)
        except TemplateRefusal:
            return ""

    @functools.cached_property
    def dialect(self) -> Dialect:
        """Probe the template with small chats, to find which forms of message it renders."""
        question, answer = {"role": USER, "content": "a"}, {"role": ASSISTANT, "content": "b"}
        parameters = {"type": "object", "properties": {"k": {"type": "string", "description": "d"}}}
        tool = {"type": "function", "function": {"name": "f", "description": "d", "parameters": parameters}}

        def rendered(dialect: Dialect, *messages: Message) -> str:
            return self.attempt(dialect.adapt([*messages]), {"tools": [tool]})

        def exchange(argument: str, result: Any) -> list[Message]:
            call = {"id": "i", "type": "function", "function": {"name": "f", "arguments": {"k": argument}}}
            calling = {"role": ASSISTANT, "content": "", "tool_calls": [call]}
            return [question, calling, {"role": TOOL, "name": "f", "tool_call_id": "i", "content": result}]

        choices = itertools.starmap(Dialect, itertools.product(("", None), (False, True), (False, True)))
        working = (choice for choice in choices if _is_json_or_text(rendered(choice, *exchange(_PROBE, "r"))))
        dialect = next(working, Dialect())
        with_object = rendered(replace(dialect, results_may_be_objects=True), *exchange("v", {"k": _PROBE}))
        thinking = answer | {"content": f"{_PROBE}{END_THINK}b"}
        empty, inline = (rendered(dialect, question, reply).count(END_THINK) for reply in (answer, thinking))
        return replace(
            dialect,
            results_may_be_objects=_is_json_or_text(with_object),
            knows_developer=_PROBE in rendered(dialect, {"role": DEVELOPER, "content": _PROBE}, question),
            adds_think_block=inline > empty > 0 and inline > rendered(dialect, question).count(END_THINK) + 1,
        )


def _is_json_or_text(text: str) -> bool:
    """Return whether a probe's object was rendered, and not as Python's `repr` of a dict."""
    return _PROBE in text and f"{{'k': '{_PROBE}'}}" not in text


def _with_arguments_as_text(call: Message) -> Message:
    return call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Give every call a short id. A result that names no call answers the first unanswered one."""
    unanswered: list[str] = []

    def short(call_id: Any, *place: int) -> str:
        if isinstance(call_id, str) and len(call_id) == _ID_LENGTH:
            return call_id
        return hashlib.sha256(str(call_id or place).encode()).hexdigest()[:_ID_LENGTH]

    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [short(call.get("id"), turn, number) for number, call in enumerate(calls)]
            message["tool_calls"] = [call | {"id": new} for call, new in zip(calls, unanswered, strict=True)]
        elif message["role"] == TOOL:
            first = unanswered.pop(0) if unanswered else None
            message["tool_call_id"] = short(message.get("tool_call_id") or first, turn)
    return messages


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise BadRecord(f"{value!r:.60} cannot be written as JSON", "Store it as JSON text.") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """Caches whether an attribute is safe, which depends only on its name and its object's type."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


@functools.cache
def _compile(source: str) -> jinja2.Template:
    """Compile with the settings and functions that transformers gives a template."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    jinja = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=refuse, strftime_now=_DATE.strftime)
    try:
        compiled = jinja.from_string(
            _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        )
    except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "message", "it is nested too deeply")
        raise RequestError(f"Line {line} of the chat template is not valid Jinja: {problem}") from None
    compiled.globals = dict(compiled.globals)  # Each rendering copies them, which is slow for a ChainMap.
    return compiled
