"""The columns that post-training data comes in, as TRL names them and as the best-known data sets do."""

import json
from collections.abc import Mapping
from typing import Any

from trainer.data.formats.reader import BadRecord, Record, is_unicode, not_utf8
from trainer.data.tokenization.chat import ASSISTANT, Message, common_length
from trainer.spec.sources.fields import field_names

Text = str | list[Message]  # plain, or for the chat template

_ROLES = {role: role for role in ("system", "developer", "user", ASSISTANT, "tool")}
_ROLES |= {"human": "user", "gpt": ASSISTANT}
_CHATS = ("messages", "conversations")
# A question's column and its answer's: FLAN's two spellings, OpenOrca's, and Alpaca's.
_EXCHANGES = {
    "inputs": "targets",
    "inputs_pretokenized": "targets_pretokenized",
    "question": "response",
    "instruction": "output",
}
_HH_TURN = "\n\nAssistant:"


def demonstration(record: Record) -> tuple[Text, Text]:
    """What is given, and what follows it."""
    if name := _first_of(record, _CHATS):
        return [], _messages(record, name)
    if _has(record, "prompt") and _has(record, "completion"):
        return _alike(_text(record, "prompt"), _text(record, "completion"))
    for asked, answered in _EXCHANGES.items():
        if isinstance(record.get(asked), str | bytes) and _has(record, answered):
            question = "\n\n".join(_string(record, name) for name in (asked, "input") if record.get(name))
            system = (
                [_turn("system", _string(record, "system_prompt"))] if record.get("system_prompt") else []
            )
            return [*system, _turn("user", question)], [_turn(ASSISTANT, _string(record, answered))]
    raise _lacking(record, "messages, conversations, prompt and completion, or inputs and targets")


def preference(record: Record) -> tuple[Text, Text, Text]:
    """The prompt, and the chosen and the rejected answer."""
    if not (_has(record, "chosen") and _has(record, "rejected")):
        raise _lacking(record, "chosen and rejected")
    chosen, rejected = _alike(_text(record, "chosen"), _text(record, "rejected"))
    repeats_the_prompt = isinstance(chosen, list) and bool(chosen) and chosen[0]["role"] != ASSISTANT
    if record.get("prompt") and not repeats_the_prompt:
        prompt = _text(record, "prompt")
        return *_alike(prompt, chosen), _alike(prompt, rejected)[1]
    shared = common_length(chosen, rejected) if isinstance(chosen, str) else _shared_turns(chosen, rejected)
    if isinstance(chosen, str) and _HH_TURN in chosen[:shared]:  # The answers may well begin alike.
        shared = chosen.rindex(_HH_TURN, 0, shared) + len(_HH_TURN)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def question(record: Record) -> Text:
    if _has(record, "prompt"):
        return _text(record, "prompt")
    if name := _first_of(record, _CHATS):
        messages = _messages(record, name)
        return messages[:-1] if messages and messages[-1]["role"] == ASSISTANT else messages
    raise _lacking(record, "prompt or messages")


def template_variables(record: Record) -> dict[str, Any]:
    tools, others = (_parsed(record.get(name)) for name in ("tools", "chat_template_kwargs"))
    return {"tools": tools or None, **(others if isinstance(others, Mapping) else {})}


def _shared_turns(first: Text, second: Text) -> int:
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )


def _alike(first: Text, second: Text) -> tuple[Text, Text]:
    """Beside a chat, plain text is the user's turn or the assistant's."""
    if isinstance(first, str) == isinstance(second, str):
        return first, second
    return ([_turn("user", first)], second) if isinstance(first, str) else (first, [_turn(ASSISTANT, second)])


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _has(record: Record, name: str) -> bool:
    return record.get(name) is not None


def _first_of(record: Record, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if _has(record, name)), None)


def _lacking(record: Record, wanted: str) -> BadRecord:
    found = ", ".join(f"{name:.60}" for name in list(field_names(record))[:30]) or "none"
    return BadRecord(f"this task reads {wanted}, and the fields are {found}", "A transform can rename them.")


def _parsed(value: Any) -> Any:
    """In CSV, a list is JSON in a cell."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    except (ValueError, RecursionError):
        return value


def _text(record: Record, name: str) -> Text:
    value = _parsed(record[name])
    is_chat = isinstance(value, list) and all(
        isinstance(each, Mapping) and {"role", "from"} & each.keys() for each in value
    )
    return (
        _messages(record, name)
        if isinstance(record[name], list) or (is_chat and value)
        else _string(record, name)
    )


def _string(record: Mapping[str, Any], name: str) -> str:
    value = record[name]
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if not isinstance(value, str):
        raise BadRecord(f"'{name}' is {value!r:.40}, not text")
    if not is_unicode(value):
        raise not_utf8()
    return value


def _messages(record: Record, name: str) -> list[Message]:
    value = _parsed(record[name])
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise BadRecord(f"'{name}' is {value!r:.40}, not a list of messages")
    return list(map(_message, value))


def _message(given: Mapping[str, Any]) -> Message:
    # Parquet gives every message all the fields that any has.
    fields = {key: value for key, value in given.items() if value is not None}
    role, content = (
        fields.pop("role", None) or fields.pop("from", None),
        fields.pop("content", fields.pop("value", None)),
    )
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise BadRecord(f"a message has the unknown role {role!r:.40}", f"The roles are {', '.join(_ROLES)}.")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and _has(dict(part), "text") for part in content
    ):
        content = "".join(_string(part, "text") for part in content)
    content = "" if content is None and "tool_calls" in fields else content
    return fields | _turn(known, _string({"content": content}, "content"))
