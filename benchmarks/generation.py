"""Greedy text from SmolLM2-135M, beside transformers: `.venv/bin/python -m benchmarks generation`.

It generates 64 tokens after a chat prompt. Loading and compiling are not timed. podctl computes in
float32, because XLA's CPU products were slower in bfloat16, and its tokens must equal the peer's in
float32. Three quarters of its time goes to reading each weight once, and the rest to one call for each
layer.
"""

import time

from benchmarks.table import Section, in_turns, record
from tests.support.cli import ROOT
from tests.support.peer import SMOL, opened, started_peer
from trainer.data.tokenization.chat import Chat
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling

TOKENS = 64
PROMPT = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]

if __name__ == "__main__":
    model, texts = opened(SMOL), set()
    writer, chat = Generator(model.model, model.load()), Chat(model.tokenizer)
    ids = chat.prompt(PROMPT)

    def ours() -> float:
        began = time.perf_counter()
        texts.add(new := tuple(writer.generate(ids, chat.stop_ids(), 0, Sampling(TOKENS, 0))))
        return len(new) / (time.perf_counter() - began)

    def theirs(dtype: str) -> float:
        seconds, new = peer("generate", SMOL, dtype, ids, TOKENS)
        texts.update([tuple(new)] * (dtype == "float32"))
        return len(new) / seconds

    with started_peer(ROOT / "benchmarks/torch_peer.py") as peer:
        contenders = {
            "podctl": ours,
            "float32": lambda: theirs("float32"),
            "bfloat16": lambda: theirs("bfloat16"),
        }
        print("With compiling and loading:", in_turns(contenders, 1))
        rates = in_turns(contenders, 5)
    assert len(texts) == 1, texts
    for dtype in ("float32", "bfloat16"):
        record(
            Section.GENERATION,
            "Generation",
            f"transformers, {dtype}",
            rates["podctl"],
            rates[dtype],
            "tokens/s",
        )
