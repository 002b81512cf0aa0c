"""Wrap the user's `optimizer.factory`, and check that the step and checkpoints can use its result."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.checkpoints.integrity import array_types
from trainer.data.sources.storage import Storage
from trainer.data.stream.user_function import UserFunction
from trainer.sharding import build_mesh
from trainer.spec.recipe.step import Optimizer

_PROBE_SIZE = 8
_DIRECTION_HINT = (
    "Return the direction alone, as optax.scale_by_adam does. podctl scales it by the learning rate, and "
    "subtracts it. A whole optimizer, such as optax.adam(1.0), needs optax.scale(-1) after it."
)


class OwnOptimizer:
    """Wraps the user's Optax transformation, and has the same interface."""

    def __init__(self, settings: Optimizer, storage: Storage) -> None:
        self.code = UserFunction(str(settings.factory), "optimizer", storage)
        self._inner = inner = self.code.with_options(settings, settings.options, "optimizer.options")
        if not (hasattr(inner, "init") and hasattr(inner, "update")):
            problem = f"returns a {type(inner).__name__}, and not an optax.GradientTransformation"
            raise self.code.error(problem, _DIRECTION_HINT)

    def init(self, weights: Any) -> Any:
        """Add a step count to the state, since Orbax cannot save an empty one."""
        with self.code.reporting_errors():
            state = jax.tree.map(jnp.asarray, self._inner.init(weights))
        for name, leaf in zip(array_types(state), jax.tree.leaves(state), strict=True):
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) or not leaf.size:
                problem = f"keeps a random key or an empty array as '{name}', which cannot be saved"
                raise self.code.error(problem, "Keep a key as its jax.random.key_data.")
        return {"count": jnp.zeros((), jnp.int32), "state": _strongly_typed(state)}

    def update(self, gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        with self.code.reporting_errors():
            directions, after = self._inner.update(gradients, state["state"], weights)
            after = _strongly_typed(after)
            directions = jax.tree.map(lambda d: d.astype("float32"), directions)
        self._check_alike(gradients, directions, "gives updates that are unlike the gradients")
        self._check_alike(state["state"], after, "gives a state that is unlike the one before")
        return directions, {"count": state["count"] + 1, "state": after}

    def check_descends(self, weights: Any) -> None:
        """Check the update's sign on small dummy weights. The wrong sign would silently raise the loss."""
        rng, alignment = np.random.default_rng(0), 0.0
        small = jax.tree.map(lambda w: rng.standard_normal(np.minimum(w.shape, _PROBE_SIZE), "f"), weights)

        def first_alignment(gradients: Any) -> Any:
            start = jax.tree.map(lambda leaf: jnp.full_like(leaf, 0.02), gradients)
            return optax.tree.vdot(self.update(gradients, self.init(start), start)[0], gradients)

        # The optimizer may need the real shapes, so a failure here proves nothing.
        with contextlib.suppress(Exception), jax.set_mesh(build_mesh({}, jax.local_devices()[:1])):
            alignment = float(jax.jit(first_alignment)(small))
        if alignment < 0:
            raise self.code.error("points against the gradient, which would raise the loss", _DIRECTION_HINT)

    def _check_alike(self, expected: Any, actual: Any, problem: str) -> None:
        before, after = array_types(expected), array_types(actual)
        for name in before | after:
            if before.get(name) != after.get(name):
                raise self.code.error(
                    f"{problem}: '{name}' is {after.get(name, 'missing')}, not {before.get(name, 'absent')}"
                )
        if jax.tree.structure(expected) != jax.tree.structure(actual):  # type: ignore[operator]
            raise self.code.error(f"{problem}: they are nested in other types")


def _strongly_typed(state: Any) -> Any:
    """Remove the weak types of Python numbers, which a checkpoint would not preserve."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
