"""Write chats briefly, and show what a task makes of a record."""

import functools
import itertools
from collections import Counter

from tests.support.cli import provisioned
from tests.support.corpus import make_recipe
from trainer.data.tokenization.tokenizer import BYTES
from trainer.tasks.registry import encoding_of


def chat(*texts):
    return [
        {"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)
    ]


def trl_templates():
    """Return the files that TRL ships, by their names."""
    folder = provisioned("peers/bin/python").parents[1]
    return {path.stem: path for path in sorted(folder.glob("lib/*/site-packages/trl/chat_templates/*.jinja"))}


@functools.cache
def _stream(task, length):
    rl = {"reward_function": "a.py:f", "max_new_tokens": 8}
    return make_recipe(task=task, data={"sequence_length": length}, rl=rl).stream


def shown(record, task="sft", tokenizer=BYTES, length=2000, tally=None):
    """Return each segment's text, with what is trained on in brackets."""
    encoding = encoding_of(task)(_stream(task, length), tokenizer)
    return texts_of(encoding.encode(record, Counter() if tally is None else tally), tokenizer)


def texts_of(examples, tokenizer=BYTES):
    texts = []
    for example in examples:
        inputs, targets, segments, positions, trained = example.fields
        for number in range(1, segments.max() + 1):
            own = segments == number
            assert positions[own].tolist() == list(range(own.sum()))
            assert targets[own][:-1].tolist() == inputs[own][1:].tolist()
            assert not trained[own][-1]
            pairs = zip(inputs[own].tolist(), [0, *trained[own]], strict=False)
            runs = itertools.groupby(pairs, lambda pair: pair[1])
            parts = ((tokenizer.text_with_special([token for token, _ in run]), is_in) for is_in, run in runs)
            texts.append("".join(f"[{text}]" if is_in else text for text, is_in in parts))
    return texts
