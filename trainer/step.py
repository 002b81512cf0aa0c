"""The computations of a run, as functions of a recipe and a mesh: create, train and evaluate."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from trainer.data.batch import FIELDS
from trainer.kernels.choice import choose_kernels
from trainer.models.decoder import Decoder, weight_axes
from trainer.objectives import OBJECTIVES
from trainer.objectives.totals import Totals
from trainer.optimizer import build_optimizer
from trainer.sharding import constrain, spec_of
from trainer.spec.recipe import Recipe

# {"weights": nested dicts of arrays, "optimizer": Optax's state}
State = dict[str, Any]
Batch = Mapping[str, Array]


class Votes(NamedTuple):
    """These ride through the step, so that hosts agree on the last one with no extra collective."""

    was_signalled: bool
    has_more_data: bool


class Program:
    """Needs no real devices until something runs, so it can also be compiled for a TPU that is not here."""

    def __init__(self, recipe: Recipe, vocab_size: int, mesh: Mesh) -> None:
        self.mesh, self.kernels = mesh, choose_kernels(recipe.model, mesh.devices.flat[0])
        self._recipe, self._vocab_size = recipe, vocab_size
        self._objective = OBJECTIVES[recipe.task]
        self._optimizer = build_optimizer(recipe.optimizer)
        abstract_model = nnx.eval_shape(self._new_model)
        self._structure = nnx.graphdef(abstract_model)
        self.abstract_state = self._with_shardings(
            jax.eval_shape(self._new_state), weight_axes(abstract_model)
        )
        self._state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.batch_sharding = self._sharding("batch", None)
        self.votes_sharding = self._sharding("devices", None)
        shape = (recipe.train.batch_size, recipe.data.sequence_length)
        self._abstract_batch = dict.fromkeys(
            FIELDS, jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.batch_sharding)
        )

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state["weights"]))

    @property
    def local_experts(self) -> list[int]:
        """Those of which this process's devices hold any part."""
        count = self._recipe.model.experts
        shards = self._sharding("experts").addressable_devices_indices_map((count,)).values() if count else ()
        return sorted({expert for index in shards if index for expert in range(count or 0)[index[0]]})

    def create_state(self) -> State:
        """Each device creates only its own shards. The values do not depend on the mesh."""
        with jax.set_mesh(self.mesh):
            return jax.jit(self._new_state, out_shardings=self._state_shardings)()

    def compile_train_step(self) -> jax.stages.Compiled:
        """`(state, batch, learning rate, votes) -> (state, metrics)`; consumes the state.

        votes is one row of `Votes` for each device, and `metrics["votes"]` is whether any said yes.
        """
        with jax.set_mesh(self.mesh):
            return self.trace_train_step().lower().compile()

    def trace_train_step(self) -> jax.stages.Traced:
        rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=self._sharding())
        votes = jax.ShapeDtypeStruct(
            (self.mesh.size, len(Votes._fields)), jnp.bool_, sharding=self.votes_sharding
        )
        step = jax.jit(self._train, donate_argnums=0, out_shardings=(self._state_shardings, self._sharding()))
        with jax.set_mesh(self.mesh):
            return step.trace(self.abstract_state, self._abstract_batch, rate, votes)

    def compile_evaluation(self) -> jax.stages.Compiled:
        """`(weights, batch) -> (summed loss, tokens)`"""
        evaluate = jax.jit(self._evaluate, out_shardings=self._sharding())
        with jax.set_mesh(self.mesh):
            return evaluate.lower(self.abstract_state["weights"], self._abstract_batch).compile()

    def _new_model(self) -> Decoder:
        train = self._recipe.train
        key = jax.random.key(train.seed)
        return Decoder(self._recipe.model, self._vocab_size, self.kernels, jnp.dtype(train.precision), key)

    def _new_state(self) -> State:
        weights = nnx.to_pure_dict(nnx.state(self._new_model()))
        return {"weights": weights, "optimizer": self._optimizer.init(weights)}

    def _loss(self, weights: Any, batch: Batch) -> tuple[Array, Totals]:
        """The first is what is minimized: the objective's loss, and the routers' over the mean layer."""
        totals, model = self._objective(nnx.merge(self._structure, weights), batch), self._recipe.model
        if totals.routers is None:
            return totals.loss, totals
        of_routers = model.balance_loss * totals.routers.balance + model.router_z_loss * totals.routers.z
        return totals.loss + of_routers.mean(), totals

    def _train(self, state: State, batch: Batch, rate: Array, votes: Array) -> tuple[State, dict[str, Any]]:
        weights = state["weights"]

        def loss_and_gradients(part: Batch) -> Any:
            gradients, totals = jax.grad(self._loss, has_aux=True)(weights, part)
            return totals, jax.lax.with_sharding_constraint(gradients, self._state_shardings["weights"])

        (loss, tokens, routers), gradients = self._sum_over_parts(loss_and_gradients, batch)
        scale = 1 / jnp.maximum(tokens, 1)
        gradients = jax.tree.map(lambda gradient: gradient * scale, gradients)
        directions, optimizer = self._optimizer.update(gradients, state["optimizer"], weights)
        weights = jax.tree.map(lambda weight, direction: weight - rate * direction, weights, directions)
        metrics = {
            "loss": loss * scale,
            "tokens": tokens,
            "gradient_norm": optax.tree.norm(gradients),
            "votes": votes.any(axis=0),
        }
        if routers is not None:
            metrics["routers"] = routers
        return {"weights": weights, "optimizer": optimizer}, metrics

    def _evaluate(self, weights: Any, batch: Batch) -> tuple[Array, Array]:
        return self._sum_over_parts(lambda part: self._loss(weights, part)[1][:2], batch)

    def _sum_over_parts(self, compute: Any, batch: Batch) -> Any:
        count = self._recipe.train.accumulation
        if count == 1:
            return compute(batch)
        # Every count-th row makes a part, so that no row has to change its device.
        parts = {
            name: constrain(rows.reshape(-1, count, rows.shape[-1]).swapaxes(0, 1), None, "batch", None)
            for name, rows in batch.items()
        }
        shapes = jax.eval_shape(compute, {name: rows[0] for name, rows in parts.items()})
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return jax.lax.scan(
            lambda total, part: (jax.tree.map(jnp.add, total, compute(part)), None), zeros, parts
        )[0]

    def _sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(*axes))

    def _with_shardings(self, state: State, axes: dict[str, Any]) -> State:
        """A moment is sharded like its weight. Counters and Adafactor's small factors are replicated."""
        weights = dict(jax.tree.leaves_with_path(state["weights"]))
        axes_by_path = dict(jax.tree.leaves_with_path(axes, is_leaf=lambda node: isinstance(node, tuple)))

        def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            owner = next((own for own in weights if path[-len(own) :] == own), None)
            own_axes = axes_by_path[owner] if owner and weights[owner].shape == leaf.shape else ()
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding(*own_axes))

        return jax.tree.map_with_path(place, state)
