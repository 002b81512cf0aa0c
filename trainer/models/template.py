"""A model without its weights: their shapes and places on a mesh, and how to make them or run with them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from trainer.kernels.choice import choose_kernels
from trainer.models.adapters import Weights
from trainer.models.decoder import Decoder, Variant, weight_axes
from trainer.sharding import spec_of
from trainer.spec.recipe.model import Model


class Template:
    def __init__(self, sizes: Model, vocab_size: int, variant: Variant, precision: str, mesh: Mesh) -> None:
        self.sizes, self.vocab_size, self.variant, self.mesh = sizes, vocab_size, variant, mesh
        self.kernels = choose_kernels(sizes, mesh.abstract_mesh.abstract_device)
        self.dtype = jnp.dtype(precision)
        model = nnx.eval_shape(lambda: self._new(0))
        self._structure, self.axes = nnx.graphdef(model), weight_axes(model)
        self.abstract: Weights = jax.tree.map(self._placed, jax.eval_shape(lambda: self.fresh(0)), self.axes)

    def fresh(self, seed: int) -> Weights:
        return nnx.to_pure_dict(nnx.state(self._new(seed)))

    def bind(self, weights: Weights) -> Decoder:
        return nnx.merge(self._structure, weights)

    def _new(self, seed: int) -> Decoder:
        return Decoder(
            self.sizes, self.vocab_size, self.kernels, self.dtype, jax.random.key(seed), self.variant
        )

    def _placed(self, leaf: Any, axes: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec_of(*axes)))


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
