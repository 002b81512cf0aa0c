"""The tokens that Muon needs to reach tuned AdamW's held-out loss: `.venv/bin/python -m benchmarks muon`.

Every run is a trial of `podctl sweep`, and all take about 45 minutes. The model is `llama-tiny`, on bytes,
with 4,096 tokens a step. Each run warms up for a tenth of its steps, and then decays linearly to 0. Each
optimizer gets seven learning rates on seed 0: five from a grid, and two more around the best. Nothing else
is tuned.

Muon then runs for shorter and shorter lengths on three seeds. The step count at which it equals AdamW on a
seed is interpolated between two of those lengths. Step times come from separate short runs that take turns,
so the time leaves out start-up and compiling.

AdamW's best rate lies near where it turns unstable, and its seeds differ widely. That flatters Muon, and a
longer warm-up might narrow the gap.
"""

import json
import statistics
import sysconfig
from pathlib import Path

import numpy as np

from benchmarks.bench import bench
from benchmarks.table import Section, record
from tests.support.cli import QUICK_COMPILE

STEPS, SEEDS, TIMED_STEPS = 320, 3, 40
RATES = [2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2]
SHORTER = [200, 140, 100, 70]
RECIPE = {
    "model": {"preset": "llama-tiny", "remat": "none"},
    "data": {
        "sequence_length": 128,
        "lanes": 8,
        "sources": [{"files": "corpus.jsonl"}],
        "held_out": {"fraction": 0.02, "tokens": 131_072},
    },
    "train": {"batch_size": 32, "precision": "float32"},
    "optimizer": {"schedule": "linear", "final_fraction": 0},
    "tracking": {"tensorboard": False},
}


def write_corpus(path: Path) -> None:
    """Python's standard library in pieces of 40 lines. No run sees any of it twice."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    with path.open("w") as corpus:
        for file in sorted(library.rglob("*.py")):
            if left_out.isdisjoint(file.relative_to(library).parts):
                lines = file.read_text(errors="replace").splitlines(keepends=True)
                for first in range(0, len(lines), 40):
                    print(json.dumps({"text": "".join(lines[first : first + 40])}), file=corpus)


def sweep(podctl, name: str, steps: int, *options: str) -> list[dict]:
    """Each trial's status. Every length has a schedule of its own, which it finishes."""
    length = [f"--set=train.steps={steps}", f"--set=optimizer.warmup_steps={steps // 10}"]
    podctl("sweep", "recipe.yml", "--pod=local:1", f"--name={name}", "--detach", *length, *options)
    with podctl.spawn("watch", name) as watching:
        watching.communicate()
    trials = podctl.json("status", name, "--json")
    assert {trial["state"] for trial in trials} == {"succeeded"}, trials
    print(name, *(f"{trial['held_out_loss']:.4f}" for trial in trials), flush=True)
    return trials


def losses_of(podctl, name: str, steps: int, *options: str) -> list[float]:
    return [trial["held_out_loss"] for trial in sweep(podctl, name, steps, *options)]


def tuned(podctl, optimizer: str) -> list[str]:
    """The best of the grid, and of two more rates halfway to that one's neighbours."""

    def tried(name: str, rates: list[float]) -> dict[float, float]:
        options = (
            f"--set=optimizer.name={optimizer}",
            f"--grid=optimizer.learning_rate={','.join(map(str, rates))}",
        )
        return dict(zip(rates, losses_of(podctl, f"{name}-{optimizer}", STEPS, *options), strict=True))

    losses = tried("coarse", RATES)
    best = min(losses, key=losses.get)
    assert RATES[0] < best < RATES[-1], f"The best rate for {optimizer} may lie outside the grid."
    losses |= tried("fine", [round(best * 2**power, 4) for power in (-0.5, 0.5)])
    best = min(losses, key=losses.get)
    print(f"The best rate for {optimizer} is {best}.", flush=True)
    return [f"--set=optimizer.name={optimizer}", f"--set=optimizer.learning_rate={best}", f"--seeds={SEEDS}"]


def steps_to_reach(target: float, losses: dict[int, float]) -> float:
    """Between the two lengths on either side of it, in the logarithm of the length."""
    lengths = sorted(losses, reverse=True)
    assert losses[lengths[0]] <= target <= losses[lengths[-1]], (target, losses)
    return float(np.exp(np.interp(target, [losses[each] for each in lengths], np.log(lengths))))


def step_seconds(podctl) -> list[float]:
    """AdamW's and Muon's. They alternate, because a shared machine's speed drifts."""
    grids = ["--grid=train.seed=0,1,2", "--grid=optimizer.name=adamw,muon"]
    medians = [
        statistics.median(row["step_seconds"] for row in podctl.metrics(trial["run"]))
        for trial in sweep(podctl, "timed", TIMED_STEPS, *grids)
    ]
    return [statistics.median(medians[first::2]) for first in (0, 1)]


if __name__ == "__main__":
    with bench() as podctl:
        for name in QUICK_COMPILE:
            del podctl.variables[name]
        write_corpus(podctl.folder / "corpus.jsonl")
        (podctl.folder / "recipe.yml").write_text(json.dumps(RECIPE))
        of_adamw, of_muon = tuned(podctl, "adamw"), tuned(podctl, "muon")
        targets = losses_of(podctl, "adamw", STEPS, *of_adamw)
        by_length = {STEPS: losses_of(podctl, f"muon-{STEPS}", STEPS, *of_muon)}
        for length in SHORTER:
            by_length[length] = losses_of(podctl, f"muon-{length}", length, *of_muon)
            if all(np.greater(by_length[length], targets)):
                break
        adamw_seconds, muon_seconds = step_seconds(podctl)
        podctl("pod", "rm", "local:1", "--yes")
    needed = [
        steps_to_reach(target, {length: losses[seed] for length, losses in by_length.items()})
        for seed, target in enumerate(targets)
    ]
    print("Times fewer tokens, by seed:", *(f"{STEPS / steps:.2f}" for steps in needed))
    print(f"A step takes {adamw_seconds:.3f} s with AdamW, and {muon_seconds:.3f} s with Muon.")
    steps = statistics.mean(needed)
    per_step = RECIPE["train"]["batch_size"] * RECIPE["data"]["sequence_length"] / 1000
    record(
        Section.MUON, "Tokens to equal loss", "Tuned AdamW", steps * per_step, STEPS * per_step, "thousand"
    )
    record(
        Section.MUON, "Time to equal loss", "Tuned AdamW", steps * muon_seconds, STEPS * adamw_seconds, "s"
    )
