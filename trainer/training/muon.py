"""Muon (Jordan et al. 2024) for the layers' matrices, and Adam for all other weights."""

from typing import Any

import jax
import optax
from jax import Array

from trainer.models.stacks import is_stack
from trainer.spec.estimates.costs import NEWTON_SCHULZ_STEPS, newton_schulz_flops
from trainer.spec.recipe.step import Optimizer
from trainer.training.whole_matrices import map_whole_matrices

_ADAMW_UPDATE_RMS = 0.2  # from Liu et al. 2025. Matching it lets AdamW's learning rate carry over.


def scale_by_muon(settings: Optimizer, axes: Any) -> optax.GradientTransformation:
    """`axes` has each weight's logical axes, nested as the weights are."""
    axes_by_path = dict(jax.tree.leaves_with_path(axes, is_leaf=lambda node: isinstance(node, tuple)))

    def orthogonalize(momenta: Any, _: Any) -> Any:
        leaves, structure = jax.tree.flatten_with_path(momenta)
        stacks = [stack for _, stack in leaves]
        stack_axes = [axes_by_path[path] for path, _ in leaves]
        directions = map_whole_matrices(_orthogonalized, newton_schulz_flops, stacks, stack_axes)
        return jax.tree.unflatten(structure, directions)

    # Optax's Muon corrects its momentum's bias, which the original and torch.optim.Muon do not.
    momentum = optax.trace(settings.momentum, nesterov=True)
    return optax.partition(
        {
            "muon": optax.chain(momentum, optax.stateless(orthogonalize)),
            "adam": optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon),
        },
        lambda weights: jax.tree.map_with_path(_label, weights),
    )


def _label(path: tuple[Any, ...], weight: Array) -> str:
    """Optax's default picks 2-D weights, which here are the embeddings and the stacked norms."""
    return "muon" if is_stack(path[0].key) and weight.ndim > 2 else "adam"


def _orthogonalized(matrices: Array) -> Array:
    """Orthogonalize each matrix of [matrices, rows, columns]."""
    numbers = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    iteration = optax.contrib.scale_by_muon(
        ns_steps=NEWTON_SCHULZ_STEPS, beta=0, nesterov=False, weight_dimension_numbers=numbers
    )
    directions, _ = iteration.update(matrices, iteration.init(matrices))
    return _ADAMW_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5 * directions
