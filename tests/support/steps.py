"""A few train steps in this process."""

import jax
import numpy as np

from tests.support.corpus import make_recipe
from tests.support.meshes import mesh_of
from trainer.training.placement import place_votes
from trainer.training.step import StepFunctions, Votes


def uneven_rows():
    """Rows of very different fill, one of them all padding."""
    tokens = np.random.default_rng(0).integers(259, size=(16, 17), dtype=np.int32)
    positions = np.tile(np.arange(16, dtype=np.int32), (16, 1))
    segments = (positions < np.arange(16)[:, None]).astype(np.int32)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "segments": segments, "positions": positions}


def program_for(mesh=(), *, model=(), optimizer=(), lora=None, **train):
    train = {"batch_size": 16, "precision": "float32", **train}
    recipe = make_recipe(
        model=model, data={"sequence_length": 16}, train=train, optimizer=dict(optimizer), lora=lora
    )
    return StepFunctions(recipe, 259, mesh_of(**dict(mesh)))


def train(program, steps=3, rate=3e-3, on_step=lambda metrics: None, batches=None):
    step, state = program.compile_train_step(), program.create_state()
    history = []
    for rows in batches or [uneven_rows()] * steps:
        batch = jax.device_put(rows, program.batch_sharding)
        state, metrics = step(
            state, batch, np.float32(rate), place_votes(Votes(False, True), program.votes_sharding)
        )
        on_step(metrics)
        history.append((metrics["loss"], metrics["gradient_norm"]))
    return np.array(history), state
