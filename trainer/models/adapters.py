"""Select, zero and merge the LoRA adapters in a tree of weights."""

from typing import Any

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from trainer.models.layers import ADAPTER
from trainer.spec.recipe.post_training import Lora

Weights = dict[str, Any]  # nested dicts of arrays


def trainable(weights: Weights, lora: Lora | None) -> Weights:
    if lora is None:
        return weights
    flat = flatten_dict(weights)
    return unflatten_dict({path: flat[path] for path in flat if is_adapter(path) or path == ("head",)})


def with_overrides(weights: Weights, overrides: Weights) -> Weights:
    return unflatten_dict(flatten_dict(weights) | flatten_dict(overrides))


def with_zero_adapters(weights: Weights) -> Weights:
    """Return the model as it was before training, which is why LoRA needs no copy of it as a reference."""
    flat = flatten_dict(weights)
    return unflatten_dict(
        {path: jnp.zeros_like(leaf) if is_adapter(path) else leaf for path, leaf in flat.items()}
    )


def merged(weights: Weights, lora: Lora | None) -> Weights:
    """Add each adapter to its matrix and remove it. If `lora` is None, only remove the adapters."""
    flat = flatten_dict(weights)
    plain = {path: leaf for path, leaf in flat.items() if not is_adapter(path)}
    for *parents, name in list(plain):
        if lora and (*parents, f"{name}{ADAPTER}", "a") in flat:
            a, b = (flat[(*parents, name + ADAPTER, factor)] for factor in "ab")
            plain[(*parents, name)] += lora.scale * jnp.matmul(a, b, precision="highest")
    return unflatten_dict(plain)


def with_adapter(path: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return a weight's path, and those that its adapter's factors would have."""
    return [path, *((*path[:-1], f"{path[-1]}{ADAPTER}", factor) for factor in "ab")]


def is_adapter(path: tuple[str, ...]) -> bool:
    return path[-1] in ("a", "b") and len(path) > 1 and str(path[-2]).endswith(ADAPTER)
