"""Settle a run's mesh, remat policy and accumulation: those of its checkpoint, or else a fresh choice."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from trainer.checkpoints.checkpoint import SavedRun
from trainer.data.sources.storage import Storage
from trainer.models.adapters import merged, trainable
from trainer.models.stacks import only_stacks
from trainer.sharding import build_mesh
from trainer.spec.errors import RequestError
from trainer.spec.estimates.strategies import Devices, Strategy, choose
from trainer.spec.estimates.workload import OwnSizes, StepWork
from trainer.spec.parallelism.mesh import mesh_shape
from trainer.spec.recipe.resuming import keeps_strategy
from trainer.spec.recipe.schema import Recipe
from trainer.training.step import StepFunctions


def settle_strategy(
    recipe: Recipe,
    vocab_size: int,
    devices: Devices,
    saved: SavedRun | None,
    storage: Storage,
    *,
    is_launched: bool,
) -> Strategy:
    """`is_launched` says that podctl gave the recipe. It stores every key, so no default can have changed."""
    if saved and (strategy := _saved_strategy(saved, devices)):
        had_former_defaults = not (saved.strategy or is_launched)
        if keeps_strategy(saved.recipe, recipe, had_former_defaults=had_former_defaults):
            return strategy
    work = StepWork(recipe, vocab_size)
    if devices.accelerator and (recipe.model.layer or recipe.optimizer.factory):
        alone = build_mesh({}, jax.local_devices()[:1])  # No size depends on the mesh.
        functions = StepFunctions(recipe, vocab_size, alone, storage=storage)
        work = replace(work, own_sizes=measure_own_sizes(work, functions))
    return choose(work, devices)


def _saved_strategy(saved: SavedRun, devices: Devices) -> Strategy | None:
    """Return the checkpoint's strategy, unless it was chosen for other devices."""
    if stored := saved.strategy:
        strategy = Strategy(*(stored[name] for name in Strategy._fields))
        return strategy if stored["devices"] == devices.name else None
    # A checkpoint of an earlier release does not name its devices. Its `auto` was the mesh without a search.
    with contextlib.suppress(RequestError):
        mesh = mesh_shape(saved.recipe, devices.total, devices.slices)
        return Strategy(mesh, saved.recipe.model.remat, saved.recipe.train.accumulation)
    return None


def measure_own_sizes(work: StepWork, functions: StepFunctions) -> OwnSizes:
    """Return the sizes of the weights and the optimizer state that the user's own code has made."""
    recipe, weights = work.recipe, functions.model.abstract
    in_layers = _totals(only_stacks(merged(weights, None)), lambda leaf: leaf.size)
    sizes = OwnSizes.from_layer(work.weights, *(round(count / recipe.model.layers) for count in in_layers))
    if not recipe.optimizer.factory:
        return sizes
    trained = sum(_totals(trainable(weights, recipe.lora), _bytes))
    moments, others = _totals(functions.abstract_state["optimizer"], _bytes)
    return sizes._replace(moments=moments / trained, replicated_state=others / trained)


def _totals(tree: Any, size_of: Callable[[Any], int]) -> tuple[int, int]:
    """Return the total size of the sharded arrays, and that of the replicated ones."""
    leaves = jax.tree.leaves(tree)
    sharded = sum(size_of(leaf) for leaf in leaves if any(leaf.sharding.spec))
    return sharded, sum(map(size_of, leaves)) - sharded


def _bytes(leaf: Any) -> int:
    return leaf.size * leaf.dtype.itemsize
