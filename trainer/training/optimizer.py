"""The update rule. Its state holds only moments, so a resumed run may change any rate or limit."""

from typing import Any

import jax
import optax

from trainer.models.stacks import is_stack
from trainer.spec.recipe.step import Optimizer
from trainer.training.muon import scale_by_muon


def build_optimizer(
    settings: Optimizer, axes: Any = None, custom: Any = None
) -> optax.GradientTransformation:
    """Build a transformation whose result the step scales by the learning rate and subtracts.

    `axes` has the weights' logical axes, and `custom` is the transformation from `settings.factory`.
    """
    if custom:
        scaling = optax.GradientTransformation(custom.init, custom.update)
    elif settings.name == "adamw":
        scaling = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    elif settings.name == "muon":
        scaling = scale_by_muon(settings, axes)
    else:
        # Not optax.adafactor: its weight decay ignores the learning rate, so 0.1 would erase the weights.
        scaling = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        scaling,
        optax.add_decayed_weights(settings.weight_decay, mask=_is_decayed),
    )


def _is_decayed(weights: Any) -> Any:
    def is_decayed(path: tuple[Any, ...], weight: Any) -> bool:
        is_layer_vector = is_stack(path[0].key) and weight.ndim < 3
        return not (is_layer_vector or path[-1].key == "scale")

    return jax.tree.map_with_path(is_decayed, weights)
