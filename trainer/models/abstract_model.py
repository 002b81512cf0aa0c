"""A model without its weights. It knows their shapes and shardings, and can initialize them or bind them."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, use_abstract_mesh

from trainer.data.sources.storage import IN_PLACE, Storage
from trainer.data.stream.user_function import UserFunction
from trainer.kernels.choice import choose_kernels
from trainer.models.adapters import Weights, is_adapter
from trainer.models.decoder import Decoder, Variant, weight_axes
from trainer.models.decoder_layer import OwnLayer
from trainer.models.stacks import only_stacks
from trainer.sharding import spec_of
from trainer.spec.recipe.model import Model


class AbstractModel:
    def __init__(
        self,
        settings: Model,
        vocab_size: int,
        variant: Variant,
        precision: str,
        mesh: Mesh,
        storage: Storage = IN_PLACE,
    ) -> None:
        self.settings, self.vocab_size, self.variant, self.mesh = settings, vocab_size, variant, mesh
        self.kernels = choose_kernels(settings, mesh.abstract_mesh.abstract_device)
        self.dtype, self.storage = jnp.dtype(precision), storage
        self.own_layer = OwnLayer(settings.layer, storage) if settings.layer else None
        model = nnx.eval_shape(lambda: self._new(0))
        self._structure, self.axes, self.stacks = nnx.graphdef(model), weight_axes(model), model.stacks
        self.abstract: Weights = jax.tree.map(
            self._placed, jax.eval_shape(lambda: self.initialize(0)), self.axes
        )
        if variant.lora:
            self.abstract = self._with_frozen_types()
        if self.own_layer:
            self._check_own_weights(self.own_layer.code)

    def as_frozen(self) -> "AbstractModel":
        """Return this model for weights that are never trained. It computes the same with less memory."""
        frozen = copy.copy(self)
        frozen.abstract = self._with_frozen_types()
        return frozen

    def initialize(self, seed: int) -> Weights:
        """Draw every weight in float32, whatever type `abstract` gives it."""
        return nnx.to_pure_dict(nnx.state(self._new(seed)))

    def bind(self, weights: Weights) -> Decoder:
        return nnx.merge(self._structure, weights)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace for this mesh and type. By default, a TPU rounds a float32 product's operands to bfloat16."""
        precision = "highest" if self.dtype == jnp.float32 else None
        with use_abstract_mesh(self.mesh.abstract_mesh), jax.default_matmul_precision(precision):
            yield

    def _new(self, seed: int) -> Decoder:
        key = jax.random.key(seed)
        return Decoder(
            self.settings, self.vocab_size, self.kernels, self.dtype, key, self.variant, self.own_layer
        )

    def _with_frozen_types(self) -> Weights:
        """Give the activations' type to the matrices that the decoder casts to it before every use.

        Vectors, routers and adapters stay float32, and so does the user's layer, which may use them as such.
        """
        built_in = {stack.name for stack in self.stacks if not stack.model.layer}
        weights = flatten_dict(self.abstract)
        for path, leaf in weights.items():
            is_projection = path[0] in built_in and leaf.ndim > 2 and path[-1] != "router"
            if path[0] in ("embedding", "unembedding") or (is_projection and not is_adapter(path)):
                weights[path] = leaf.update(dtype=self.dtype)
        return unflatten_dict(weights)

    def _check_own_weights(self, code: UserFunction) -> None:
        weights, axes = flatten_dict(only_stacks(self.abstract)), flatten_dict(self.axes)
        if self.variant.lora and not any(map(is_adapter, weights)):
            raise code.error("has none of lora.targets", "Those are in `Attention` and `FeedForward`.")
        for path, leaf in weights.items():
            for size, axis, names in zip(leaf.shape, axes[path], leaf.sharding.spec, strict=True):
                devices = math.prod(self.mesh.shape[name] for name in np.ravel(names or []))
                if size % devices:
                    raise code.error(
                        f"has a weight {'.'.join(map(str, path[1:]))} whose '{axis}' axis ({size}) does "
                        f"not split over {devices} devices",
                        "Give it another size, make that axis None, or choose another mesh.",
                    )

    def _placed(self, leaf: Any, axes: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec_of(*axes)))


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
