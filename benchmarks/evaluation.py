"""Multiple choice on SmolLM2-135M beside the harness's `hf`: `.venv/bin/python -m benchmarks evaluation`.

Both sides score 64 made-up questions with four choices in float32, through lm-evaluation-harness's
`evaluate`. The peer gets the best of four batch sizes. podctl's time includes its one compilation, and
neither side's includes loading.

For endings, podctl reads a context once for all choices, which halves the tokens, and computes logits only
where there is a target. At the machine's rate for one large matrix product, the products with the weights
account for two thirds of its time. It also attends over whole rows of 512 tokens, of which 7% is padding.

For letters, the peer too reads a context once, so podctl saves only the logits and the padding. Neither side
shares the few-shot examples that several questions have in common.
"""

import os
import tempfile
from pathlib import Path

import jax

from benchmarks.table import Section, in_turns, record, seconds_for
from tests.support.cli import ROOT, write
from tests.support.peer import SMOL, opened, started_peer
from tests.support.tasks import as_lines, stories, task_yaml
from trainer.data.sources.storage import Storage
from trainer.evaluation.evaluator import Evaluator
from trainer.spec.recipe.evaluation import Eval

DOCUMENTS, BATCH_SIZES, ROUNDS = 64, (1, 4, 16, 64), 3
# About 50 tokens of context and 25 in each ending, as in HellaSwag. And one letter after 100, as in MMLU.
SHAPES = {
    "Multiple choice, endings": stories(DOCUMENTS, context=(3, 9), endings=(2, 4)),
    "Multiple choice, letters": [
        story | {"endings": list("ABCD")} for story in stories(DOCUMENTS, context=(6, 18))
    ],
}


def compare(what: str, folder: Path, peer, model, weights) -> None:
    from trainer.evaluation.tasks import Tasks

    data = {"data.jsonl": as_lines(SHAPES[what])}
    write(folder, data | {"task.yaml": task_yaml("choices", "choices", folder / "data.jsonl")})
    tasks = Tasks(Eval(tasks=["choices"], include_path=str(folder)), model.tokenizer, Storage())

    def ours() -> float:
        evaluator = Evaluator(model.model, model.tokenizer, model.cluster)  # a new one, which must compile
        jax.clear_caches()
        seconds = seconds_for(evaluator.run, weights, lambda: tasks.score(evaluator, 8192, print))
        assert len(evaluator.compiled) == 1
        return DOCUMENTS / seconds

    def theirs(batch_size: int) -> float:
        return DOCUMENTS / peer("score", SMOL, folder, "choices", batch_size)

    by_size = {size: theirs(size) for size in BATCH_SIZES}
    print("The peer's documents a second, by batch size:", by_size, flush=True)
    best = max(by_size, key=by_size.__getitem__)
    rates = in_turns({"podctl": ours, "hf": lambda: theirs(best)}, ROUNDS)
    record(Section.GENERATION, what, "lm-eval `hf`", rates["podctl"], rates["hf"], "documents/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_DATASETS_CACHE"] = f"{scratch}/cache"
        smol = opened(SMOL)
        with started_peer(ROOT / "benchmarks/torch_peer.py") as started:
            for number, shape in enumerate(SHAPES):
                compare(shape, Path(scratch, str(number)), started, smol, smol.load())
