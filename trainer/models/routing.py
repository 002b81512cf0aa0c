"""Choose each token's experts, and measure how evenly they are used."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Choices(NamedTuple):
    experts: Array  # [..., top_k]. Padding gets the number of experts, which is past the last index.
    gates: Array  # [..., top_k], float32


class RouterTotals(NamedTuple):
    """A router's statistics. They are sums over the real tokens, so that microbatches add up exactly."""

    balance: Array
    z: Array
    load: Array  # [experts]: how many tokens chose each expert
    dropped: Array  # how many choices exceeded an expert's capacity


def route(logits: Array, is_real: Array, top_k: int, normalize: bool) -> tuple[Choices, RouterTotals]:
    """Choose experts from float32 `logits`, [batch, time, experts]. `is_real` is [batch, time]."""
    count = logits.shape[-1]
    probabilities = jax.nn.softmax(logits)
    # Avoid lax.top_k, which a TPU does by sorting, and whose gradient is a scatter.
    experts, gates, taken = [], [], jnp.zeros(logits.shape, bool)
    for _ in range(top_k):
        experts.append(jnp.where(taken, -jnp.inf, logits).argmax(-1))
        is_chosen = experts[-1][..., None] == jnp.arange(count)
        gates.append(jnp.where(is_chosen, probabilities, 0).sum(-1))
        taken |= is_chosen
    gate, real = jnp.stack(gates, -1), is_real[..., None]
    # A lone gate scaled to 1 would give the router no gradient.
    if normalize and top_k > 1:
        gate /= gate.sum(-1, keepdims=True)

    # The balance loss is computed within each row, so that neither the mesh nor accumulation changes it.
    load = (taken & real).sum(1)
    shares = load / jnp.maximum(load.sum(-1, keepdims=True), 1)
    balance = count * (shares * jnp.where(real, probabilities, 0).sum(1)).sum()
    z = jnp.where(is_real, jax.nn.logsumexp(logits, -1) ** 2, 0).sum()
    choices = Choices(jnp.where(real, jnp.stack(experts, -1), count), gate)
    return choices, RouterTotals(balance, z, load.sum(0), jnp.zeros((), jnp.int32))


def router_metrics(by_layer: RouterTotals, tokens: int) -> dict[str, Any]:
    """Compute the reported metrics from a step's totals, on the host."""
    balance, z, load, dropped = (np.asarray(total, np.float64) for total in by_layer)
    shares = load / np.maximum(load.sum(axis=1, keepdims=True), 1)
    return {
        "balance_loss": balance.mean() / max(tokens, 1),
        "router_z_loss": z.mean() / max(tokens, 1),
        "expert_load": shares.mean(axis=0).round(6).tolist(),
        "expert_load_max": shares.max() * shares.shape[1],
        "dropped_tokens": int(dropped.sum()),
    }
