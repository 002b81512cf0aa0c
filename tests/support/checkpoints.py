"""A run's checkpoint without the training."""

import jax
import numpy as np
from etils import epath

from tests.support.corpus import make_recipe
from tests.support.meshes import mesh_of
from trainer.checkpoints.checkpoint import Checkpoints, DataPosition, SavedRun
from trainer.checkpoints.integrity import inspect_state
from trainer.models.abstract_model import AbstractModel
from trainer.models.decoder import Variant


def save_random_model(folder, mesh=(), seed=0, spread=0.25, **sections):
    """With large weights, and no scale of one or bias of zero, so that no term can hide."""
    recipe, rng = make_recipe(**sections), np.random.default_rng(seed)
    vocab_size = recipe.model.vocab_size or 259
    model = AbstractModel(recipe.model, vocab_size, Variant.of(recipe), "float32", mesh_of(**dict(mesh)))

    def draw(path, leaf):
        values = spread * rng.standard_normal(leaf.shape, np.float32) + (path[-1].key == "scale")
        return jax.device_put(values, leaf.sharding)

    state = {"weights": jax.tree.map_with_path(draw, model.abstract)}
    checkpoints = Checkpoints(epath.Path(folder), keep=1)
    checkpoints.save(
        SavedRun(1, recipe, DataPosition({}, None, {}), inspect_state(state).checksums), state, []
    )
    assert checkpoints.finished_save(wait=True) == 1
    return folder
