"""How fast chats become tokens and masks, beside TRL: `.venv/bin/python -m benchmarks chats`.

The messages are pieces of Python's documentation, 800 characters each. Both sides use SmolLM2's tokenizer
and Qwen 3's chat template. The peer makes the `apply_chat_template` calls of TRL's `assistant_only_loss`,
without its `datasets` map.
"""

import functools
import itertools
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.table import Section, in_turns, record, seconds_for
from tests.support.chats import chat, trl_templates
from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.peer import SMOL, started_peer
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.tasks.registry import encoding_of

MESSAGES, CHARACTERS, ROUNDS = 2000, 800, 5


def chats_of(length: int) -> list[list[dict[str, str]]]:
    text = python_docs()
    starts = itertools.cycle(range(0, len(text) - CHARACTERS, CHARACTERS))
    texts = (text[start : start + CHARACTERS] for start in starts)
    return [chat(*itertools.islice(texts, length)) for _ in range(MESSAGES // length)]


def own_seconds(folder: str, chats: list[list[dict[str, str]]]) -> float:
    stream = make_recipe(task="sft", data={"sequence_length": 32768}).stream
    encoding = encoding_of("sft")(stream, load_tokenizer(folder, Storage()))
    return seconds_for(lambda: [encoding.encode({"messages": each}, Counter()) for each in chats])


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as name,
        started_peer(ROOT / "tests/support/chat_peer_program.py") as peer,
    ):
        peer("add_tokens", SMOL, name, [], ["<think>", "</think>"])
        Path(name, "chat_template.jinja").write_bytes(trl_templates()["qwen3"].read_bytes())
        for length in (2, 40):
            chats = chats_of(length)
            contenders = {
                "ours": functools.partial(own_seconds, name, chats),
                "theirs": functools.partial(peer, "seconds_to_tokenize", name, chats),
            }
            ours, theirs = (len(chats) / each for each in in_turns(contenders, ROUNDS).values())
            record(Section.INPUT, f"Tokenize {length}-message chats", "TRL", ours, theirs, "chats/s")
