"""A toy task for the recipes' cpu sections: asked for a word, the model should shout it.

The transforms take their words from any text, and `loudness` is a reward that can be checked.
"""

import random
import re


def _words(record):
    return sorted(set(re.findall(r"\b[a-z]{3,8}\b", record["text"])))[:20]


def _asking_for(word):
    return [{"role": "user", "content": f"say {word}"}]


def _answer(text):
    return [{"role": "assistant", "content": text}]


def chats(record):
    """Only one answer in four is loud, which leaves something for a reward to teach."""
    for word in _words(record):
        yield {"messages": _asking_for(word) + _answer(word.upper() if random.random() < 0.25 else word)}


def pairs(record):
    for word in _words(record):
        yield {"prompt": _asking_for(word), "chosen": _answer(word.upper()), "rejected": _answer(word)}


def prompts(record):
    for word in _words(record):
        yield {"prompt": _asking_for(word), "word": word}


def loudness(completions):
    """The share of each answer that is capital letters."""
    texts = (completion[0]["content"] for completion in completions)
    return [len(re.findall("[A-Z]", text)) / max(len(text), 1) for text in texts]
