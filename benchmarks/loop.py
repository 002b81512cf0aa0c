"""The whole loop beside the bare step: `.venv/bin/python -m benchmarks loop`.

The loop is the default job's, with its input, metrics and events. The peer is the same compiled step on a
fixed batch, dispatched repeatedly with no wait.

The loop dispatches one step ahead. Of its own CPU time, a third goes to placing the batch, a quarter to
fetching the metrics, a fifth to dispatch, and the rest to the event and the input. On shared cores that time
is taken from the step. An accelerator shares no core with the host, so one case gives XLA a core to itself.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil

from benchmarks.table import Section, in_turns, record
from benchmarks.training import bare_step, prepared
from tests.support.cli import ROOT
from trainer.spec.recipe.loader import read_recipe
from trainer.training.loop import Loop

SETTLING_STEPS, ROUNDS = 8, 21
ON_ITS_OWN_CORE = "Loop, 20 ms steps, dedicated core"
# What is changed in the default job, and how many steps make a turn.
ROWS = {
    "Training loop": ([], 12),
    "Loop, 20 ms steps": (["train.batch_size=4", "data.sequence_length=96"], 50),
    ON_ITS_OWN_CORE: (["train.batch_size=4", "data.sequence_length=80"], 50),
}


def give_xla_its_own_core() -> int:
    """As an accelerator has its chip. Threads stay on the cores of the one that started them."""
    for_xla, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [for_xla])
    jax.devices()
    os.sched_setaffinity(0, others)
    return for_xla


def clocks(core: int) -> np.ndarray:
    """The time, and how long that core has idled."""
    return np.array([time.perf_counter(), psutil.cpu_times(percpu=True)[core].idle])


def time_loop(folder: Path, settings: list[str], steps: int, core: int) -> dict[str, np.ndarray]:
    """Both clocks for each turn, without the first steps, while the input fills its queues, and the last."""
    settings = [*settings, f"train.steps={steps + 2 * SETTLING_STEPS}", "data.held_out=null"]
    recipe = read_recipe(ROOT / "recipes/llama.yml", settings).resolve(["cpu"]).recipe
    with prepared(recipe, folder) as (run, _, _):
        bare_steps = bare_step(run.functions, dict(run.first_batch.fields), steps)

    def bare() -> np.ndarray:
        began = clocks(core)
        bare_steps()
        return clocks(core) - began

    def whole() -> np.ndarray:
        marks = []
        with prepared(recipe, folder) as (run, cluster, report):

            def emit(kind: str, real=report.events.emit, **fields):
                if kind == "step" and fields["step"] in (SETTLING_STEPS, SETTLING_STEPS + steps):
                    marks.append(clocks(core))
                return real(kind, **fields)

            report.events.emit = emit
            Loop(run, cluster, report).train()
        return marks[1] - marks[0]

    bare()
    return in_turns({"loop": whole, "bare": bare}, ROUNDS)


def main(what: str) -> None:
    core = give_xla_its_own_core() if what == ON_ITS_OWN_CORE else 0
    settings, steps = ROWS[what]
    with tempfile.TemporaryDirectory() as folder:
        turns = time_loop(Path(folder), settings, steps, core)
    seconds, idle = ({name: each[:, clock] for name, each in turns.items()} for clock in range(2))
    record(Section.TRAINING, what, "Bare step", steps / seconds["loop"], steps / seconds["bare"], "steps/s")
    if what == ON_ITS_OWN_CORE:  # The machine's drift hides 1% in a rate, but not in this.
        busy = (100 * (1 - idle[name] / seconds[name]) for name in ("loop", "bare"))
        record(Section.TRAINING, "That core's utilization", "Bare step", *busy, "%")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        for row in ROWS:
            subprocess.run([sys.executable, "-m", "benchmarks.loop", row], check=True)
