"""Seeded random chats, under every template that TRL ships, beside transformers' ids and TRL's masks."""

import dataclasses
import itertools
import json
import random
import re
from collections import Counter

import pytest

from tests.support.chats import trl_templates
from tests.support.peer import SMOL
from trainer.data.formats.reader import BadRecord
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.tokenizer import load_tokenizer

pytestmark = pytest.mark.slow

CHATS_FOR_EACH = 16
SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\s\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>"
)
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The generation_config.json of their models names these, though other special tokens come first.
STOPS = ["<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>"]
# These are the differences in the trained tokens that the recipe reference lists under `chat_template`.
END_OF_THE_PROMPT = re.compile(r"(<assistant>|</?think>|<\|channel>thought|\s)+")
AFTER_THE_STOP_TOKEN = re.compile(r"\s*(</s>)?")
AFTER_THE_PROMPT = re.compile(r"(<\|turn>model|</?think>|w\d+w hm|\s)+")
ENDINGS = ["", "", ".", "!\n", " Ålesund 🐟", ' "so"', " 42", "\n\n1.\n\n2."]


def random_chat(seed):
    """Every text has a word of its own, such as `w12w`."""
    rng, numbers = random.Random(seed), itertools.count()
    thinks, has_tools = rng.choice([None, None, "key", "inline"]), rng.random() < 0.4

    def word():
        return f"w{next(numbers)}w"

    def text():
        return f"{word()} said{rng.choice(ENDINGS)}"

    def answer(content, **keys):
        if thinks and rng.random() < 0.8:
            if thinks == "inline":
                content = f"<think>\n{word()} hm\n</think>\n\n{content}"
            else:
                keys |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), f"{word()} hm")
        return {"role": "assistant", "content": content, **keys}

    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
    function = {"name": "look_up", "description": "Find it.", "parameters": schema}
    messages = [{"role": "system", "content": text()}] * (rng.random() < 0.5)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.randint(0, 2) * has_tools):
            ids = [f"{next(numbers):09}" for _ in range(rng.choice([1, 1, 1, 2]))]
            calls = [
                {
                    "id": each,
                    "type": "function",
                    "function": {"name": "look_up", "arguments": {"city": word()}},
                }
                for each in ids
            ]
            messages.append(answer(text() if rng.random() < 0.15 else "", tool_calls=calls))
            messages += [
                {"role": "tool", "name": "look_up", "tool_call_id": each, "content": text()} for each in ids
            ]
        messages.append(answer(text()))
    variables = (
        {"tools": [{"type": "function", "function": function}]} if has_tools and rng.random() < 0.7 else {}
    )
    return messages, variables | rng.choice(
        [{}, {}, {"enable_thinking": bool(thinks), "thinking": bool(thinks)}]
    )


def words(value):
    return set(re.findall(r"w\d+w|Find it", value if isinstance(value, str) else json.dumps(value)))


def without_reasoning(message):
    content = "" if "tool_calls" in message else message["content"].rpartition("</think>")[2]
    return [content, message.get("tool_calls")]


def needed_by(turn, messages, variables):
    return words([variables, [*map(without_reasoning, messages[:turn])], messages[turn]])


def is_expressible(chat, messages, variables, turns):
    """Whether the template shows each answer whole, and with one think block, if that is the last."""
    for turn in turns:
        try:
            text = chat.render(messages[: turn + 1], variables)
        except BadRecord:
            return False
        if needed_by(turn, messages, variables) - words(text) or re.search(r"</think>\s*<think>", text):
            return False
    return True


def why_ids_differ(ours, theirs):
    """Each reason is one that the recipe reference lists under `chat_template`."""
    if words(ours) - words(theirs):
        return "a dropped part is put back"
    if ours in (f"{theirs}<|user|>", f"{theirs}<|observation|>"):
        return "the last turn gets its end"
    if re.search(r"</think>\s*<think>", theirs):
        return "no second think block"
    raise AssertionError(f"{ours!r} is not {theirs!r}")


def check_mask(tokenizer, answered, mask):
    ours, theirs = {*itertools.chain(*answered.answers)}, {at for at, is_in in enumerate(mask) if is_in}
    for is_ours, alone in ((True, ours - theirs), (False, theirs - ours)):
        for _, pairs in itertools.groupby(enumerate(sorted(alone)), lambda pair: pair[1] - pair[0]):
            run = [at for _, at in pairs]
            is_head = run[-1] + 1 in ours & theirs
            assert is_head or not is_ours
            allowed = AFTER_THE_PROMPT if is_ours else END_OF_THE_PROMPT if is_head else AFTER_THE_STOP_TOKEN
            assert allowed.fullmatch(tokenizer.text_with_special([answered.ids[at] for at in run]))


def compare(chat, tokenizer, messages, variables, ids, trl_ids, mask):
    """Return what became of the chat."""
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        found = chat.answered(messages, turns, variables)
    except BadRecord:
        assert not is_expressible(chat, messages, variables, turns)
        return "refused"
    trained = []
    for each in found:
        for answer in each.answers:
            text = tokenizer.text_with_special(each.ids[answer.start : answer.stop])
            (turn,) = (turn for turn in turns if words(messages[turn]) == words(text))
            seen = words(tokenizer.text_with_special(each.ids[: answer.stop]))
            assert needed_by(turn, messages, variables) <= seen <= words([variables, messages[: turn + 1]])
            assert each.ids[answer[-1]] in tokenizer.special_tokens
            trained.append(turn)
    assert sorted(trained) == turns
    if ids is None:
        return "respelled"  # DeepSeek's templates take arguments only as text.
    if found[0].ids != ids:
        return why_ids_differ(*(tokenizer.text_with_special(each) for each in (found[0].ids, ids)))
    if len(found) > 1:
        return "split"
    if found[0].ids != trl_ids:
        return "same ids"  # TRL trains with a template of its own, which gives other text.
    check_mask(tokenizer, found[0], mask)
    return "same ids, and masks compared"


def test_every_template_gives_transformers_ids_and_trls_mask_and_no_answer_loses_a_part(tmp_path, chat_peer):
    templates, outcomes = trl_templates(), Counter()
    special = sorted({token for path in templates.values() for token in SPECIAL.findall(path.read_text())})
    chat_peer("add_tokens", SMOL, tmp_path, special, PLAIN)
    loaded = load_tokenizer(str(tmp_path), Storage())
    stop_ids = (loaded.end_id, *(token for token, text in loaded.special_tokens.items() if text in STOPS))

    for name, path in templates.items():
        if name.removesuffix("_training") in ("idefics2", "idefics3", "llava_next", "smolvlm"):
            continue  # These take only lists of images and texts as content.
        tokenizer = dataclasses.replace(loaded, chat_template=path.read_text(), stop_ids=stop_ids)
        chat, chats = Chat(tokenizer), [random_chat(f"{name}{seed}") for seed in range(CHATS_FOR_EACH)]
        own = Counter()
        for given, theirs in zip(chats, chat_peer("trained", tmp_path, path, chats), strict=True):
            try:
                own[compare(chat, tokenizer, *given, *theirs)] += 1
            except (AssertionError, ValueError) as error:
                raise AssertionError(f"{name}: {given}") from error
        assert own["refused"] < CHATS_FOR_EACH, name
        outcomes += own

    print(len(templates), outcomes)
    assert len(templates) > 200
    assert outcomes["same ids, and masks compared"] > outcomes.total() / 2
