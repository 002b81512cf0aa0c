"""Read messages and tools as OpenAI, ShareGPT, LLaMA-Factory, Axolotl and TRL write them.

The result is what transformers documents for templates. A turn that is only context has `weight: 0`.
"""

import re
from collections.abc import Mapping
from typing import Any

from trainer.data.formats.reader import BadRecord, TableStruct
from trainer.data.tokenization.template import (
    ASSISTANT,
    DEVELOPER,
    END_THINK,
    REASONING,
    REASONING_KEYS,
    SYSTEM,
    TOOL,
    USER,
    Message,
)
from trainer.tasks.encodings.cells import as_flag, as_list, as_text, fold_key, parsed, without_padding

_CALL = "function_call"
_ROLES = {
    **{role: role for role in (SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL, "environment")},
    "human": USER,
    **dict.fromkeys(("gpt", "model", "bot", _CALL, "tool_call"), ASSISTANT),
    **dict.fromkeys(("observation", "ipython", "function", "function_response", "tool_response"), TOOL),
}
_TRAINING_FLAGS = ("weight", "train", "training", "loss")
_UNSUPPORTED = ("train_detail", "training_detail", "audio", "images")
_PART_TYPES = ("text", "image", "image_url")  # A list of these is content, and not a tool's JSON result.
_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{(\s*["']content["']\s*:.*)?\s*["'](role|from)["']\s*:""", re.I | re.S)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == ASSISTANT and message.get("weight") != 0


def is_chat(value: Any) -> bool:
    """Text that even begins like a list of messages counts, so that a damaged chat is not read as prose."""
    if not isinstance(value, str):
        return isinstance(value, list | Mapping)
    if (content := parsed(value)) is value:
        return bool(_LIKE_A_CHAT.match(value))
    first = content[0] if isinstance(content, list) and content else content
    keys = _fields(first).keys() if isinstance(first, Mapping) else set()
    return keys >= {"from", "value"} or ("role" in keys and bool(keys & {"content", "value", "tool_calls"}))


def read_messages(value: Any, name: str) -> list[Message]:
    items = as_list(value, name, "messages")
    if not all(isinstance(item, Mapping) for item in items):
        raise BadRecord(f"'{name}' is {value!r:.40}, not a list of messages")
    # A table that was saved as JSON keeps its padding, which shows in the user's turns.
    is_padded = any(
        item.get("role") == USER and item.get("tool_calls", ()) is None and not isinstance(item, TableStruct)
        for item in items
    )
    messages = [_message(_fields(without_padding(item, is_padded=is_padded))) for item in items]
    unanswered: list[str] = []
    for message in messages:  # Some templates name the function above its result.
        if "tool_calls" in message:
            unanswered = [call["function"]["name"] for call in message["tool_calls"]]
        elif message["role"] == TOOL and unanswered:
            function = unanswered.pop(0)
            if "tool_call_id" not in message:
                message.setdefault("name", function)
    return messages


def read_tools(value: Any, name: str) -> list[Message]:
    tools = without_padding(as_list(value, name, "tools"))
    for tool in tools:
        function = parsed(tool.get("function", tool)) if isinstance(tool, Mapping) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRecord(f"'{name}' has {tool!r:.40}, which is not a function with a name")
        if "parameters" in function:
            function["parameters"] = _without_absent_properties(parsed(function["parameters"]))
        if "function" in tool:
            tool["function"] = function
    return [tool if "function" in tool else _wrapped(tool) for tool in tools]


def _wrapped(function: Message) -> Message:
    return {"type": "function", "function": {key: function[key] for key in function if key != "type"}}


def _without_absent_properties(schema: Any) -> Any:
    """Drop null entries, since a JSON Schema allows null only as a default or a constant."""
    if not isinstance(schema, Mapping):
        return schema
    kept = [key for key in schema if schema[key] is not None or key in ("default", "const")]
    return {key: _without_absent_properties(schema[key]) for key in kept}


def _fields(mapping: Mapping[Any, Any]) -> Message:
    return {fold_key(key): value for key, value in mapping.items() if value is not None}


def _take(fields: Message, *keys: str) -> Any:
    """Remove all of these keys, and return the first value that is not empty, or else any."""
    values = [fields.pop(key) for key in keys if key in fields]
    return next((value for value in values if value not in ("", [])), values[0] if values else None)


def _message(fields: Message) -> Message:
    name = fold_key(str(fields.get("role") or fields.get("from")))
    raw_role = _take(fields, "role", "from")
    if (role := _ROLES.get(name)) is None:
        raise BadRecord(
            f"a message has the unknown role {raw_role!r:.40}", f"The roles are {', '.join(_ROLES)}."
        )
    if key := next((key for key in _UNSUPPORTED if fields.get(key)), None):
        raise BadRecord(f"a message has '{key}', which podctl cannot train on", "A transform can remove it.")
    flags = {key: as_flag(fields.pop(key), key) for key in _TRAINING_FLAGS if key in fields}
    if role != ASSISTANT and any(flags.values()):
        raise BadRecord(
            f"a message of the role {role} has a true '{max(flags, key=flags.__getitem__)}', and only the "
            "assistant's turns are trained on",
            "A transform can remove it.",
        )
    content = _take(fields, "content", "value", "text", "refusal")
    reasoning, calls = _take(fields, *REASONING_KEYS), _take(fields, "tool_calls", _CALL)
    if name in (_CALL, "tool_call") and not calls:
        content, calls = _split_off_calls(content)
    if not (role == TOOL and content is not None and _is_object(content)):
        content, thoughts = _text_and_reasoning("" if content is None and (calls or reasoning) else content)
        reasoning = reasoning or thoughts
    message = {"role": role, "content": content, **fields}
    if (reasoning or calls) and role != ASSISTANT:
        raise BadRecord(f"a message of the role {role} has {'tool calls' if calls else 'reasoning'}")
    if reasoning:
        message[REASONING] = as_text(reasoning, REASONING)
    if calls := calls and list(map(_call, as_list(calls, "tool_calls", "calls"))):
        message["tool_calls"] = calls
    return message if all(flags.values()) or role != ASSISTANT else message | {"weight": 0}


def _is_object(result: Any) -> bool:
    if isinstance(result, list) and result:
        return not all(isinstance(part, Mapping) and part.get("type") in _PART_TYPES for part in result)
    return not isinstance(result, str | bytes)


def _text_and_reasoning(content: Any) -> tuple[str, str]:
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        return as_text(content, "content"), ""
    texts, thoughts = list[str](), list[str]()
    for part in map(_fields, content):
        kind = part.get("type", "text")
        if kind not in ("text", "input_text", "output_text", "refusal", *REASONING_KEYS):
            raise BadRecord(f"a message has a part of the type {kind!r:.40}, and podctl trains on text alone")
        text = as_text(_take(part, "text", "value", "content", kind), "text")
        (thoughts if kind in REASONING_KEYS else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _split_off_calls(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory writes calls as JSON, perhaps in tags, and perhaps after a think block."""
    if not isinstance(content, str):
        return "", content
    if tagged := _TAGGED_CALL.findall(content):
        calls = [call for text in tagged for call in as_list(text, _CALL, "calls")]
        return _TAGGED_CALL.sub("", content).strip(), calls
    thought, tag, rest = content.rpartition(END_THINK)
    return thought + tag, as_list(rest, _CALL, "calls")


def _call(raw_call: Any) -> Message:
    call = _fields(raw_call) if isinstance(raw_call, Mapping) else {}
    inner = parsed(call.pop("function", None))
    function = _fields(inner) if isinstance(inner, Mapping) else call
    name, text = _take(function, "name"), _take(function, "arguments", "parameters", "args")
    if not isinstance(name, str):
        raise BadRecord(f"the tool call {raw_call!r:.60} has no function's name")
    if not isinstance(arguments := parsed(text or {}), Mapping):
        raise BadRecord(f"the arguments of a call of {name:.40} are {text!r:.40}, not a JSON object")
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}
