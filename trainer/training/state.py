"""A run's state: the shapes, types and shardings of its arrays, which are frozen, and how it is created."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from trainer.checkpoints.integrity import State, array_types, split_state
from trainer.models.abstract_model import AbstractModel, shardings_of
from trainer.models.adapters import Weights, trainable, with_overrides
from trainer.spec.recipe.step import StepSpec


class StateLayout:
    def __init__(
        self,
        recipe: StepSpec,
        model: AbstractModel,
        frozen_models: Mapping[str, AbstractModel],
        optimizer: optax.GradientTransformation,
    ) -> None:
        self._recipe, self._model, self._optimizer = recipe, model, optimizer
        self._frozen_models = {name: frozen_models[name].abstract for name in recipe.stored_frozen_models}
        trained = trainable(model.abstract, recipe.lora)
        weights = {"weights": model.abstract, **self._frozen_models}
        self.abstract: State = weights | {"optimizer": self._abstract_optimizer(trained)}
        # These name the arrays that no step changes.
        self.frozen_names = array_types(weights).keys() - array_types({"weights": trained}).keys()

    def trace_creation(self, loaded: Mapping[str, Weights]) -> jax.stages.Traced:
        """Trace `(loaded) -> the rest of the state`. No loaded weight is drawn, copied or consumed."""
        names = array_types(loaded)

        def create(loaded: Mapping[str, Weights]) -> State:
            return split_state(self._new_state(loaded), names)[1]

        shardings = shardings_of(split_state(self.abstract, names)[1])
        with self._model.tracing():
            return jax.jit(create, out_shardings=shardings).trace(loaded)

    def _new_state(self, loaded: Mapping[str, Weights]) -> State:
        recipe = self._recipe
        weights = with_overrides(self._model.initialize(recipe.train.seed), loaded.get("weights", {}))

        def copy_like(abstract: Weights) -> Weights:
            return jax.tree.map(lambda weight, leaf: jnp.array(weight, leaf.dtype), weights, abstract)

        return {
            "weights": copy_like(self._model.abstract),
            "optimizer": self._optimizer.init(trainable(weights, recipe.lora)),
            **{name: loaded.get(name) or copy_like(like) for name, like in self._frozen_models.items()},
        }

    def _abstract_optimizer(self, trained: Weights) -> Any:
        """A moment is sharded like its weight. Counters and Adafactor's small factors are replicated."""
        weights = dict(jax.tree.leaves_with_path(trained))
        replicated = NamedSharding(self._model.mesh, PartitionSpec())

        def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            for weight_path, weight in weights.items():
                if path[-len(weight_path) :] == weight_path and weight.shape == leaf.shape:
                    return weight
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=replicated)

        with self._model.tracing():
            return jax.tree.map_with_path(place, jax.eval_shape(self._optimizer.init, trained))


def in_types_of(abstract: State, state: State) -> State:
    """Convert the arrays that have another type, freeing each before the next is converted."""

    def convert(leaf: jax.ShapeDtypeStruct, array: jax.Array) -> jax.Array:
        if array.dtype == leaf.dtype:
            return array
        converted = jax.block_until_ready(array.astype(leaf.dtype))
        array.delete()
        return converted

    return jax.tree.map(convert, abstract, state)
