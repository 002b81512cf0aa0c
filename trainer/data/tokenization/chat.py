"""Render a chat with the tokenizer's template, and find the assistant's tokens in it."""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.data.formats.reader import BadRecord
from trainer.data.tokenization.tokenizer import MAX_STOP_IDS, Tokenizer
from trainer.spec.errors import RequestError

Message = dict[str, Any]

ASSISTANT = "assistant"
_STAND_IN = "\ue000\ue001"  # from the private-use area, so that no template changes it
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
# Today's date would make a resumed run's batches differ. Llama 3's templates fall back on this one.
_DATE = datetime.date(2024, 7, 26)


class AnsweredIds(NamedTuple):
    ids: list[int]
    answers: list[range]  # the places of each answer's tokens, with the one that ends it


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[type-var, list-item]  # noqa: RUF071


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def prompt(self, messages: list[Message], variables: Mapping[str, Any] | None = None) -> list[int]:
        """Up to where the assistant writes."""
        return self._encode(self.render(messages, variables, is_open=True))

    def whole(
        self, messages: list[Message], first: int = 0, variables: Mapping[str, Any] | None = None
    ) -> AnsweredIds:
        """The ids are those of the chat rendered at once. Only turns from `first` on count as answers."""
        text = self.render(messages, variables)
        ids = self._encode(text)
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == ASSISTANT]
        spans = filter(None, (self._characters_of(turn, messages, text, variables) for turn in turns))
        return AnsweredIds(ids, list(filter(None, (self._tokens_of(*span, text, ids) for span in spans))))

    def stop_ids(self) -> list[int]:
        """With the token that ends a turn, which a base model's files do not name. Always of one length."""
        found = list(self._tokenizer.stop_ids)
        with contextlib.suppress(RequestError, BadRecord, IndexError):
            ids, answers = self.whole([{"role": "user", "content": "a"}, {"role": ASSISTANT, "content": "b"}])
            found[:0] = [token for token in [ids[answers[0][-1]]] if token in self._tokenizer.special_tokens]
        return (list(dict.fromkeys(found)) * MAX_STOP_IDS)[:MAX_STOP_IDS]

    def _characters_of(
        self, turn: int, messages: list[Message], text: str, variables: Mapping[str, Any] | None
    ) -> tuple[int, int] | None:
        """Whatever changes when the turn is swapped for another.

        Rendering only the turns so far would not do, since some templates treat the last turn differently.
        """
        swapped = [*messages[:turn], {"role": ASSISTANT, "content": _STAND_IN}, *messages[turn + 1 :]]
        before, is_shown, after = self.render(swapped, variables).partition(_STAND_IN)
        if not is_shown:
            return None
        start = common_length(text, before)
        end = len(text) - common_length(text[start:][::-1], after[::-1])
        with contextlib.suppress(
            BadRecord
        ):  # The model must also write what lies between prompt and content.
            if turn and text.startswith(prompt := self.render(messages[:turn], variables, is_open=True)):
                start = min(start, len(prompt))
        return start, end

    def _tokens_of(self, start: int, end: int, text: str, ids: list[int]) -> range:
        """A token that lies across an edge counts."""
        first, through = common_length(self._encode(text[:start]), ids), self._encode(text[:end])
        last = common_length(through, ids)
        last = min(last + (last < len(through)), len(ids))
        for place in range(last, min(last + 2, len(ids))):
            if ids[place] in self._tokenizer.special_tokens:
                return range(first, place + 1)
            if self._tokenizer.text_of([ids[place]]).strip():
                break
        return range(first, last)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_with_special([text])[0].tolist()

    def check_has_template(self) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError(
                "The tokenizer has no chat template.",
                hint="Start from an instruct model, or set chat_template to a Jinja file or to `plain`.",
            )
        return self._tokenizer.chat_template

    def render(
        self, messages: list[Message], variables: Mapping[str, Any] | None = None, *, is_open: bool = False
    ) -> str:
        template = _compiled(self.check_has_template())
        given = {"tools": None, "documents": None, **self._tokenizer.special_by_name}
        given |= {**self._tokenizer.template_variables, **(variables or {})}
        try:
            return template.render(given | {"messages": messages, "add_generation_prompt": is_open})
        except Exception as error:  # A template is a program.
            raise BadRecord(f"the chat template refuses this: {error!s:.200}".rstrip(".")) from None


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    """With the settings and functions that transformers gives a template."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=refuse, strftime_now=_DATE.strftime)
    try:
        return jinja.from_string(
            _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        )
    except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "message", "it is nested too deeply")
        raise RequestError(f"Line {line} of the chat template is not valid Jinja: {problem}") from None
