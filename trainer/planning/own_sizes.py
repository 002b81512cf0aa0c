"""Measure the weights and state of the user's own layer and optimizer, by tracing them on the CPU."""

from typing import Any

import jax

from trainer.data.sources.storage import Storage
from trainer.models.adapters import merged, trainable
from trainer.models.stacks import only_stacks
from trainer.sharding import build_mesh
from trainer.spec.estimates.workload import OwnSizes, StepWork
from trainer.training.step import StepFunctions


def measure(work: StepWork, storage: Storage) -> OwnSizes:
    recipe = work.recipe
    functions = StepFunctions(recipe, work.vocab_size, build_mesh({}, jax.devices()[:1]), storage=storage)
    functions.check_own_code()
    weights, state = functions.model.abstract, functions.abstract_state["optimizer"]
    sharded, replicated = (
        round(count / recipe.model.layers) for count in _words(only_stacks(merged(weights, None)))
    )
    trained = sum(_words(trainable(weights, recipe.lora)))
    moments, others = (count / trained if recipe.optimizer.factory else 0 for count in _words(state))
    return OwnSizes.of_layer(work.weights, sharded, replicated)._replace(
        moments=moments, replicated_state=others
    )


def _words(tree: Any) -> tuple[float, float]:
    """Return the total size of the sharded arrays and of the replicated ones, in words of four bytes."""
    leaves = jax.tree.leaves(tree)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    sharded = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves if any(leaf.sharding.spec))
    return sharded / 4, (total - sharded) / 4
