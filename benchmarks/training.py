"""The step beside transformers', and a save beside a synchronous one.

.venv/bin/python -m benchmarks training

The step is a small Llama's, in float32, with gradient clipping and AdamW. The peer has its own
environment, and both sides get the allocator settings that a launch uses on CPUs. By a trace on an EPYC,
matrix products take about three quarters of podctl's time. The rest is copies, mostly transposes and the scan
over layers, and elementwise work. Unrolling the scans gains 5%, and nearly doubles the time to compile.

The save is of that Llama with 16 layers and its optimizer moments, to a local disk. podctl waits for one pass
over the state, which computes the checksums and finds any NaN, and then for Orbax to begin. On a TPU the
pause also includes the copy to the host, and a synchronous save to a bucket takes far longer.
"""

import contextlib
import io
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks.table import Section, in_turns, record, seconds_for
from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.peer import started_peer
from trainer.checkpoints.integrity import inspect_state
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.heartbeat import Heartbeat
from trainer.sharding import build_mesh
from trainer.spec.events import EventWriter
from trainer.spec.recipe.schema import Recipe
from trainer.training.placement import place_votes
from trainer.training.prepare import PreparedRun, prepare
from trainer.training.report import Reporter
from trainer.training.saving import Saver
from trainer.training.start import RunSetup
from trainer.training.step import StepFunctions, Votes

MODEL = {"dim": 512, "layers": 4, "heads": 8, "kv_heads": 4, "ffn_dim": 1408, "vocab_size": 8192}
THEIR_NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
THEIR_NAMES += ("intermediate_size", "vocab_size")
ROWS, LENGTH, ROUNDS = 4, 256, 21


def bare_step(program: StepFunctions, fields: dict[str, np.ndarray], count: int = 1) -> Callable[[], float]:
    """Gives the mean time of `count` steps, which are dispatched without a wait between them."""
    step, state = program.compile_train_step(), program.create_state()
    given = jax.device_put(fields, program.batch_sharding), np.float32(1e-4)
    votes = place_votes(Votes(False, True), program.votes_sharding)

    def train() -> None:
        nonlocal state
        for _ in range(count):
            state = step(state, *given, votes)[0]
        jax.block_until_ready(state)

    return lambda: seconds_for(train) / count


def llama(**sizes: int) -> Recipe:
    model, train = MODEL | sizes | {"remat": "none"}, {"batch_size": ROWS, "precision": "float32"}
    return make_recipe(model=model, data={"sequence_length": LENGTH}, train=train)


def step(_: Path) -> None:
    ids = np.random.default_rng(0).integers(MODEL["vocab_size"], size=(ROWS, LENGTH), dtype=np.int32)
    fields = {"inputs": ids, "targets": np.roll(ids, -1, 1), "segments": np.ones_like(ids)}
    fields["positions"] = np.tile(np.arange(LENGTH, dtype=np.int32), (ROWS, 1))
    options = dict(zip(THEIR_NAMES, MODEL.values(), strict=True))
    with started_peer(ROOT / "benchmarks/torch_peer.py") as peer:
        contenders = {
            "podctl": bare_step(
                StepFunctions(llama(), MODEL["vocab_size"], build_mesh({}, jax.devices())), fields
            ),
            "eager": lambda: peer("train", options, False, ids.tolist()),
            "compiled": lambda: peer("train", options, True, ids.tolist()),
        }
        in_turns(contenders, 2)
        rates = {name: ids.size / seconds for name, seconds in in_turns(contenders, ROUNDS).items()}
    for way in ("eager", "compiled"):
        record(
            Section.TRAINING, "Train step", f"transformers, {way}", rates["podctl"], rates[way], "tokens/s"
        )


@contextlib.contextmanager
def prepared(recipe: Recipe, folder: Path):
    shutil.rmtree(folder / "job", ignore_errors=True)
    (folder / "events").unlink(missing_ok=True)
    report, cluster = Reporter(EventWriter(folder / "events"), Heartbeat()), Cluster(Membership())
    with contextlib.redirect_stdout(io.StringIO()):
        run = prepare(RunSetup(recipe, str(folder / "job"), None, "never", jax.devices()), cluster, report)
        with contextlib.closing(run.later_batches):
            yield run, cluster, report


def save(folder: Path) -> None:
    numbers = itertools.count(1)

    def blocked(run: PreparedRun) -> float:
        seconds = seconds_for(saver.save, next(numbers), state, run.first_batch)
        saver.report_finished(wait=True)
        return seconds

    def synchronous() -> float:
        shutil.rmtree(folder / "plain", ignore_errors=True)
        return seconds_for(ocp.Checkpointer(ocp.StandardCheckpointHandler()).save, folder / "plain", state)

    with prepared(llama(layers=16), folder) as (run, cluster, report):
        state, saver = run.functions.create_state(), Saver(run, cluster, report)
        # Moments that are all zero would compress to nothing.
        votes = place_votes(Votes(False, True), run.functions.votes_sharding)
        batch = run.placement.place(run.first_batch)
        state = run.functions.compile_train_step()(state, batch, np.float32(1e-4), votes)[0]
        blocked(run)
        contenders = {"podctl": lambda: blocked(run), "orbax": synchronous}
        seconds = in_turns(contenders | {"checksums": lambda: seconds_for(inspect_state, state)}, ROUNDS)
    for what, name in (("Pause for a save", "podctl"), ("Its checksums alone", "checksums")):
        record(Section.TRAINING, what, "Synchronous Orbax save", seconds[name], seconds["orbax"], "s")


if __name__ == "__main__":
    for part in (step, save):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
