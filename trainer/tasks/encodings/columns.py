"""Turn a record into a prompt and its answers, from whichever of the well-known columns it has."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer.data.formats.reader import BadRecord, MissingColumns, Record
from trainer.data.tokenization.conversation import common_length
from trainer.data.tokenization.template import ASSISTANT, DEVELOPER, SYSTEM, USER, Message
from trainer.spec.sources.fields import field_names, fields_found
from trainer.tasks.encodings.cells import as_list, as_text, fold_key, is_given, parsed, without_padding
from trainer.tasks.encodings.messages import is_chat, read_messages, read_tools, turn

Text = str | list[Message]  # plain text, or messages for the chat template

_CHATS = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt", "system_message")
# A record's question joins all of these that it has, in this order. Each maps to its usual answer column.
_QUESTIONS = {
    "instruction": "output",
    "question": "response",
    "query": "response",
    "problem": "solution",
    "inputs": "targets",
    "inputs_pretokenized": "targets_pretokenized",
    "message_1": "message_2",
    "article": "summary",
    "input": "output",
}
_ANSWERS = ("completion", "output", "response", "solution", "answer", "generation")
_PAIRS = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "preferred_output": "non_preferred_output",
}
_PROMPT_EXPECTED = "Put the prompt in 'prompt', 'question' or 'instruction', or a chat in 'messages'."
_PAIR_EXPECTED = "Put the better answer in 'chosen', and the worse one in 'rejected'."
_DEMONSTRATION_EXPECTED = (
    "Put a chat in 'messages' or 'conversations'. Or give 'prompt' with 'completion', 'instruction' with "
    "'output', or 'question' with 'answer'. Finished text goes in 'text', and its tokens in 'input_ids'."
)
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_HH_TURN = "\n\nAssistant:"
_PART_OF_A_WORD = re.compile(r"\s*[A-Za-z0-9]*")


class Exchange(NamedTuple):
    """The prompt and the answers are all plain text, or all lists of messages."""

    prompt: Text
    answers: list[Text]
    variables: dict[str, Any]  # for the chat template


class Columns:
    """This finds a record's columns in any letter case, and remembers which of them were read."""

    def __init__(self, record: Record) -> None:
        self.record, self.read = record, set[str]()
        # A name that is spelled exactly comes last, and so wins.
        self._names = {fold_key(key): key for key in sorted(record, key=lambda key: fold_key(key) == key)}

    def peek(self, key: str) -> Any:
        value = self.record[self._names[key]] if key in self._names else None
        return value if is_given(value) else None

    def first(self, *keys: str) -> str | None:
        return next((key for key in keys if self.peek(key) is not None), None)

    def take(self, key: str) -> Any:
        self.read.add(self._names[key])
        return self.peek(key)

    def text(self, key: str) -> str:
        value = self.take(key)
        return str(value) if type(value) is int else as_text(value, self._names[key])

    def messages(self, key: str) -> list[Message]:
        return read_messages(self.take(key), self._names[key])

    def text_or_messages(self, key: str) -> Text:
        return self.messages(key) if is_chat(self.peek(key)) else self.text(key)

    def lacking(self, missing: str, expected: str) -> BadRecord:
        empty = {name for name, value in self.record.items() if not is_given(value)}
        names = [f"'{name:.60}'{' (empty)' if name in empty else ''}" for name in field_names(self.record)]
        return MissingColumns(
            f"this record has no {missing}; {fields_found(names)}",
            f"{expected} The source's `transform` can rename fields.",
        )


def read_exchange(columns: Columns, answers: int) -> Exchange:
    """Read a prompt with no answer, with one, or with a chosen and a rejected one."""
    if key := next((key for key in _MEDIA if columns.peek(key) not in (None, "", "[]", [])), None):
        raise BadRecord(f"this record has '{key}', and podctl trains on text alone", "Remove that column.")
    readers = {0: _prompt, 1: _demonstration, 2: _pair}
    prompt, *replies = readers[answers](columns)
    system, variables = columns.first(*_SYSTEM), _variables(columns)
    instructions = columns.text(system) if system else ""
    has_chats = any(is_chat(columns.peek(key)) for key in (*_CHATS, *_PAIRS, "completion"))
    is_plain = all(isinstance(text, str) for text in (prompt, *replies))
    if is_plain and not (instructions.strip() or "tools" in variables or has_chats):
        return Exchange(prompt, replies, variables)
    turns = _as_turns(prompt, USER)
    answered = [_as_turns(reply, ASSISTANT) for reply in replies]
    if instructions.strip():
        if turns:
            turns = _with_system(turns, instructions)
        else:
            answered = [_with_system(reply, instructions) for reply in answered]
    return Exchange(turns, [*answered], variables)


def has_question(columns: Columns) -> bool:
    return columns.first(*_CHATS, "prompt", *_QUESTIONS) is not None


def _prompt(columns: Columns) -> list[Text]:
    if not has_question(columns) and columns.first(*_PAIRS):
        return _pair(columns)[:1]
    if is_chat(columns.peek("prompt")) or not (key := columns.first(*_CHATS)):
        prompt = _question(columns)
    else:
        prompt = columns.messages(key)
        prompt = prompt[:-1] if prompt and prompt[-1]["role"] == ASSISTANT else prompt
    if prompt is None:
        raise columns.lacking("prompt", _PROMPT_EXPECTED)
    if _is_blank(prompt):
        raise BadRecord("the prompt is empty")
    return [prompt]


def _demonstration(columns: Columns) -> list[Text]:
    """The answers in `history`, and all those of a whole chat, are trained on too."""
    usual = [answer for key, answer in _QUESTIONS.items() if _is_question(columns.peek(key))]
    answer = columns.first(*([] if columns.first("prompt") else usual), *_ANSWERS, *usual)
    for label in ("kto_tag", "label") if answer == "completion" else ("kto_tag",):
        if str(columns.peek(label)).lower() == "false":
            raise BadRecord(f"'{label}' marks this answer as undesirable", f"Add `where: {label} == true`.")
    if key := columns.first(*_CHATS):
        chat = columns.messages(key)
        is_open = bool(chat) and chat[-1]["role"] != ASSISTANT
        return [chat, columns.text_or_messages(answer)] if answer and is_open else [[], chat]
    if not answer or (prompt := _question(columns)) is None:
        raise columns.lacking("chat, and no prompt with an answer", _DEMONSTRATION_EXPECTED)
    if columns.first("prompt", *_QUESTIONS) == "input" and _is_blank(prompt):
        raise BadRecord("the question is empty")
    reply = columns.text_or_messages(answer)
    if columns.first("history"):
        return [[], [*_as_turns(prompt, USER), *_as_turns(reply, ASSISTANT)]]
    return [prompt, reply]


def _pair(columns: Columns) -> list[Text]:
    if not ((key := columns.first(*_PAIRS)) and columns.first(_PAIRS[key])):
        raise columns.lacking("pair of answers", _PAIR_EXPECTED)
    chosen, rejected = map(columns.text_or_messages, (key, _PAIRS[key]))
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        chosen, rejected = _as_turns(chosen, ASSISTANT), _as_turns(rejected, ASSISTANT)
        if chosen and chosen[0]["role"] != ASSISTANT:
            return _split_chats(columns, chosen, rejected)
    if is_chat(columns.peek("prompt")) or not (key := columns.first(*_CHATS)):
        prompt = _question(columns)
    else:
        prompt = columns.messages(key)
        if any(prompt[-1:] == _as_turns(answer, ASSISTANT) for answer in (chosen, rejected)):
            prompt = prompt[:-1]
    if prompt is not None and not _is_blank(prompt):
        return [prompt, chosen, rejected]
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = chosen[: common_length(chosen, rejected)]
        if _HH_TURN in shared:  # In Anthropic's HH format, the answers themselves may begin alike.
            shared = shared[: shared.rindex(_HH_TURN) + len(_HH_TURN)]
        if not _PART_OF_A_WORD.fullmatch(shared):
            return [shared, chosen[len(shared) :], rejected[len(shared) :]]
    raise _no_prompt(columns)


def _split_chats(columns: Columns, chosen: list[Message], rejected: list[Message]) -> list[Text]:
    """Split off the prompt from two whole chats, each of which repeats it or the end of it."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((at for at, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
    before = columns.messages("prompt") if is_chat(columns.peek("prompt")) else []
    prompt = before[: before.index(chosen[0]) if chosen[0] in before else None] + chosen[:shared]
    if _is_blank(prompt):
        raise _no_prompt(columns)
    return [prompt, chosen[shared:], rejected[shared:]]


def _no_prompt(columns: Columns) -> BadRecord:
    error = columns.lacking("prompt, and its answers share no start", _PROMPT_EXPECTED)
    return BadRecord(error.problem, error.hint)


def _question(columns: Columns) -> Text | None:
    """Read the prompt. Only `prompt` may stay plain text. Any other column becomes a user's message."""
    question: Text
    if columns.first("prompt"):
        question = columns.text_or_messages("prompt")
    elif isinstance(request := _request(columns), Mapping):
        question = read_messages(request["messages"], "input")
    elif keys := [key for key in _QUESTIONS if _is_question(columns.peek(key))]:
        if is_chat(columns.peek(keys[0])):
            question = columns.messages(keys[0])
        else:
            if _is_question(columns.peek("context")):
                keys.append("context")
            texts = dict.fromkeys(filter(None, map(columns.text, keys)))
            question = [turn(USER, "\n\n".join(texts))]
    else:
        return None
    return [*_history(columns), *_as_turns(question, USER)] if columns.first("history") else question


def _is_question(value: Any) -> bool:
    """FLAN has token ids in `inputs`, beside their text."""
    return value is not None and not (isinstance(value, list) and all(type(item) is int for item in value))


def _request(columns: Columns) -> Mapping[str, Any] | None:
    """OpenAI's preference files have the messages and the tools in `input`."""
    if not columns.first("preferred_output"):
        return None
    request = parsed(columns.peek("input"))
    return parsed(columns.take("input")) if isinstance(request, Mapping) and "messages" in request else None


def _history(columns: Columns) -> list[Message]:
    """LLaMA-Factory has a question and its answer in each item."""
    items = as_list(columns.take("history") or [], "history", "exchanges")
    if items and isinstance(items[0], Mapping):
        return columns.messages("history")
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        raise BadRecord(f"'history' is {items!r:.40}, not a list of questions with their answers")
    return [
        turn(role, as_text(text, "history"))
        for item in items
        for role, text in zip((USER, ASSISTANT), item, strict=True)
    ]


def _variables(columns: Columns) -> dict[str, Any]:
    key, others = columns.first("tools", "functions"), dict[str, Any]()
    tools = columns.take(key) if key else (_request(columns) or {}).get("tools")
    if columns.first("chat_template_kwargs"):
        others = without_padding(parsed(columns.take("chat_template_kwargs") or {}))
        if not isinstance(others, Mapping):
            raise BadRecord(f"'chat_template_kwargs' is {others!r:.40}, not a JSON object")
    tools = others.get("tools") or tools
    if tools and (functions := read_tools(tools, key or "tools")):
        return {**others, "tools": functions}
    return dict(others)


def _as_turns(text: Text, role: str) -> list[Message]:
    return [turn(role, text)] if isinstance(text, str) else text


def _with_system(turns: list[Message], instructions: str) -> list[Message]:
    if not (turns and turns[0]["role"] in (SYSTEM, DEVELOPER)):
        return [turn(SYSTEM, instructions), *turns]
    existing = turns[0]["content"]
    joined = existing if instructions.strip() in existing else f"{instructions}\n\n{existing}".strip()
    return [turns[0] | {"content": joined}, *turns[1:]]


def _is_blank(prompt: Text) -> bool:
    """A system message is a prompt only where no user speaks."""
    turns = _as_turns(prompt, USER)
    questions = [message for message in turns if message["role"] == USER] or turns
    return not any(str(message["content"]).strip() for message in questions)
