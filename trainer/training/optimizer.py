"""The update rule. Its state holds only moments, so a resumed run may change any rate or limit."""

import math
from typing import Any

import jax
import optax

from trainer.spec.recipe.step import Optimizer


def learning_rate_at(step: int, settings: Optimizer, steps: int) -> float:
    """Linear warm-up, then a cosine. `step` counts from 1, so the first step already learns."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    cosine = (1 + math.cos(math.pi * (step - settings.warmup_steps) / (steps - settings.warmup_steps))) / 2
    return settings.learning_rate * (settings.final_fraction + (1 - settings.final_fraction) * cosine)


def build_optimizer(settings: Optimizer) -> optax.GradientTransformation:
    """Gives the direction to move against; the step scales it by the learning rate."""
    if settings.name == "adamw":
        scaling = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    else:
        # Not optax.adafactor: its weight decay ignores the learning rate, so 0.1 would erase the weights.
        scaling = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        scaling,
        optax.add_decayed_weights(settings.weight_decay, mask=_is_decayed),
    )


def _is_decayed(weights: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith(("scale", "_bias")), weights)
