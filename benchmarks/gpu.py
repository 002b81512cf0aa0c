"""The trainer on one GPU in bfloat16, beside transformers on the same card.

python -m benchmarks.gpu --peer PYTHON --peak TFLOPS [--set KEY=VALUE ...]

This Python needs the `gpu` extra. The peer's needs transformers, and PyTorch with CUDA. The contenders take
turns at the card, each in a process of its own, since they do not fit in its memory together.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.workload import StepWork
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.recipe.schema import Recipe

ROOT = Path(__file__).parents[1]
WARM_UP, ROUNDS, STEPS_IN_A_ROUND, VOCAB_SIZE = 10, 5, 10, 32000
STEPS = WARM_UP + ROUNDS * STEPS_IN_A_ROUND
RECIPE = {
    "task": "pretrain",
    "model": {"preset": "llama-1b", "vocab_size": VOCAB_SIZE, "remat": "attention"},
    "tokenizer": "bytes",
    "data": {"sequence_length": 2048, "lanes": 1, "epochs": None, "sources": [{"builtin": "python-docs"}]},
    "train": {"steps": STEPS, "batch_size": 8, "precision": "bfloat16"},
    "optimizer": {"learning_rate": 3e-4, "warmup_steps": 20},
    "checkpoint": {"every": STEPS},
}


def trainer(path: Path, overrides: list[str]) -> list[float]:
    """When each step of the whole loop ended."""
    events = path.with_name("events.jsonl")
    settings = [f"--set={each}" for each in (*overrides, f"checkpoint.dir={path.parent}")]
    command = [sys.executable, "-m", "trainer", path, "--platform=gpu", f"--events={events}", *settings]
    subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
    steps = [each for each in map(json.loads, events.read_text().splitlines()) if each["event"] == "step"]
    print(f"podctl's loss went from {steps[0]['loss']:.2f} to {steps[-1]['loss']:.2f}.", flush=True)
    return [step["time"] for step in steps]


def transformers(python: str, recipe: Recipe, *, is_compiled: bool) -> list[float]:
    model, shape = recipe.model, [recipe.train.batch_size, recipe.data.sequence_length]
    options = {
        "hidden_size": model.dim,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "intermediate_size": model.ffn_dim,
        "vocab_size": VOCAB_SIZE,
    }
    answer = subprocess.run(
        [python, "-P", ROOT / "benchmarks/torch_peer.py"],
        input=json.dumps(["train_on_gpu", options, is_compiled, shape, STEPS]),
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(answer.stdout)


def report(name: str, times: list[float], work: StepWork, peak_teraflops: float) -> None:
    marks = times[WARM_UP - 1 :: STEPS_IN_A_ROUND]
    rates = sorted(STEPS_IN_A_ROUND / (marks[n + 1] - marks[n]) for n in range(ROUNDS))
    low, median, high = (
        rate * model_flops(work) / (peak_teraflops * 1e12)
        for rate in (rates[0], statistics.median(rates), rates[-1])
    )
    tokens = statistics.median(rates) * work.tokens
    print(f"| {name} | {tokens:,.0f} | {median:.1%} | {low:.1%} to {high:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="Without it, only podctl runs.")
    parser.add_argument(
        "--peak", metavar="TFLOPS", type=float, required=True, help="The card's, in bfloat16."
    )
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "gpu.yml")).write_text(json.dumps(RECIPE))
        recipe = read_recipe(path, arguments.overrides).resolve(["gpu"]).recipe
        work = StepWork(recipe, VOCAB_SIZE)
        report("podctl", trainer(path, arguments.overrides), work, arguments.peak)
    for way in ("eager", "compiled") if arguments.peer else ():
        times = transformers(arguments.peer, recipe, is_compiled=way == "compiled")
        report(f"transformers, {way}", times, work, arguments.peak)


if __name__ == "__main__":
    main()
