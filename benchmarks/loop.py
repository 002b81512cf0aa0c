"""The whole loop beside the bare step: `.venv/bin/python -m benchmarks loop`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.table import in_turns, record
from benchmarks.training import bare_step, prepared
from tests.support.cli import ROOT
from trainer.spec.recipe.loader import read_recipe
from trainer.training.loop import Loop

SETTLING_STEPS, ROUNDS = 8, 21
ON_ITS_OWN_CORE = "A loop of 20 ms steps, which have a core to themselves"
# What is changed in the default job, how many steps make a turn, and the target.
ROWS = {
    "The whole loop": ([], 12, "≥ 0.98"),
    "A loop of 20 ms steps": (["train.batch_size=4", "data.sequence_length=96"], 50, "≥ 0.99"),
    ON_ITS_OWN_CORE: (["train.batch_size=4", "data.sequence_length=80"], 50, "≥ 0.99"),
}


def give_xla_its_own_core() -> None:
    """As an accelerator has its chip. Threads stay on the cores of the one that started them."""
    for_xla, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [for_xla])
    jax.devices()
    os.sched_setaffinity(0, others)


def time_loop(folder: Path, settings: list[str], steps: int) -> dict[str, np.ndarray]:
    """Leaves out the first steps, while the input fills its queues, and the last, when it is done."""
    settings = [*settings, f"train.steps={steps + 2 * SETTLING_STEPS}", "data.held_out=null"]
    recipe = read_recipe(ROOT / "recipes/llama.yml", settings).resolve(["cpu"]).recipe
    with prepared(recipe, folder) as (run, _, _):
        bare = bare_step(run.functions, dict(run.first_batch.fields), steps)

    def whole() -> float:
        with prepared(recipe, folder) as parts:
            Loop(*parts).train()
        events = map(json.loads, (folder / "events").read_text().splitlines())
        times = [event["time"] for event in events if event["event"] == "step"]
        return (times[SETTLING_STEPS + steps] - times[SETTLING_STEPS]) / steps

    bare()
    return in_turns({"loop": whole, "bare": bare}, ROUNDS)


def main(what: str) -> None:
    if what == ON_ITS_OWN_CORE:
        give_xla_its_own_core()
    settings, steps, target = ROWS[what]
    with tempfile.TemporaryDirectory() as folder:
        seconds = time_loop(Path(folder), settings, steps)
    record(what, "The bare step", 1 / seconds["loop"], 1 / seconds["bare"], "steps/s", target)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        for row in ROWS:
            subprocess.run([sys.executable, "-m", "benchmarks.loop", row], check=True)
