"""Extra terms that can be added to any task's loss: the z-loss, and the user's `train.loss`."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from trainer.data.sources.storage import Storage
from trainer.data.stream.user_function import UserFunction
from trainer.spec.recipe.step import Train
from trainer.spec.tasks import OWN_METRIC
from trainer.tasks.objective import Outputs

MAX_OWN_METRICS = 32
_METRIC_NAME = re.compile(r"[A-Za-z][\w.-]{0,39}", re.ASCII)


def z_loss(weight: float, outputs: Outputs) -> tuple[Array, dict[str, Array]]:
    """Penalize a large softmax normalizer, as in Chowdhery et al. 2022, section 5."""
    return weight * outputs.log_z**2, {"z_loss": outputs.log_z**2}


class OwnLoss:
    def __init__(self, settings: Train, storage: Storage) -> None:
        self.code, self._options = UserFunction(str(settings.loss), "loss", storage), settings.options

    def __call__(self, outputs: Outputs) -> tuple[Array, dict[str, Array]]:
        returned = self.code.with_options(outputs, self._options, "train.options")
        term, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not isinstance(metrics, Mapping) or len(metrics) > MAX_OWN_METRICS:
            raise self.code.error(
                f"should return its term, or that and a dict of up to {MAX_OWN_METRICS} metrics"
            )
        for name in metrics:
            if name == "loss" or not (isinstance(name, str) and _METRIC_NAME.fullmatch(name)):
                hint = (
                    "Use up to 40 letters, digits, '_', '.' and '-'. The term itself is reported as `loss`."
                )
                raise self.code.error(f"returns a metric named {name!r:.60}", hint)
        shape = outputs.is_trained.shape
        named = {"loss": term, **metrics}
        by_token = {name: self._by_token(name, value, shape) for name, value in named.items()}
        return by_token["loss"], {OWN_METRIC + name: values for name, values in by_token.items()}

    def _by_token(self, name: str, value: Any, shape: tuple[int, ...]) -> Array:
        actual = () if isinstance(value, int | float) else getattr(value, "shape", None)
        if actual not in ((), shape):
            what = f"a {type(value).__name__}" if actual is None else f"the shape {actual}"
            hint = f"Return one number, or one for each token: {shape}."
            raise self.code.error(f"returns {what} as its {'term' if name == 'loss' else name}", hint)
        return jnp.broadcast_to(jnp.asarray(value, jnp.float32), shape)
