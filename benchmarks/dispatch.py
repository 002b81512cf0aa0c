"""Dispatch by index beside one-hot dispatch, on the CPU: `.venv/bin/python -m benchmarks.dispatch`.

Each sends the tokens to their experts' rows and brings them back weighted. The experts themselves do nothing.
"""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.dispatch import combine, permute_with_gates, sort_by_expert
from trainer.spec.parallelism.experts import grouped_rows

TOKENS, EXPERTS, TOP_K, DIM = 4096, 64, 2, 512


def by_index(x, gates, experts):
    row_map, _ = sort_by_expert(experts, EXPERTS, *grouped_rows(experts.size, EXPERTS))
    rows, row_gates = jax.lax.optimization_barrier(permute_with_gates(x, gates, row_map))
    return combine(rows * row_gates[:, None], row_map)


def by_one_hot(capacity):
    """As in GShard, with the least capacity that drops nothing."""

    def dispatch(x, gates, experts):
        chosen = jax.nn.one_hot(experts, EXPERTS)
        wants, weights = chosen.sum(1), (chosen * gates[..., None]).sum(1)
        slots = jax.nn.one_hot((wants.cumsum(0) - 1).astype(int), capacity) * wants[..., None]
        rows = jax.lax.optimization_barrier(jnp.einsum("tec,td->ecd", slots, x))
        return jnp.einsum("tec,ecd->td", slots * weights[..., None], rows)

    return dispatch


def with_gradients(dispatch):
    def both_passes(x, gates, experts):
        result, pull_back = jax.vjp(lambda x, gates: dispatch(x, gates, experts), x, gates)
        return result, *pull_back(x)

    return both_passes


def seconds_for(function, inputs):
    started = time.perf_counter()
    jax.block_until_ready(function(*inputs))
    return time.perf_counter() - started


def main():
    rng = np.random.default_rng(0)
    experts = rng.random((TOKENS, EXPERTS)).argsort()[:, :TOP_K]
    inputs = jax.device_put(
        (rng.standard_normal((TOKENS, DIM), "f"), rng.random((TOKENS, TOP_K), "f"), experts)
    )
    pair = (by_index, by_one_hot(np.bincount(experts.ravel()).max()))
    for name, functions in (("forward", pair), ("both passes", map(with_gradients, pair))):
        ours, theirs = map(jax.jit, functions)
        for one, other in zip(*(jax.tree.leaves(f(*inputs)) for f in (ours, theirs)), strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)
        rounds = [(seconds_for(ours, inputs), seconds_for(theirs, inputs)) for _ in range(9)]
        index, one_hot = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = sorted(slow / fast for fast, slow in rounds)
        print(
            f"{name}: index {index:.0f} ms, one-hot {one_hot:.0f} ms; "
            f"{statistics.median(ratios):.1f} times ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        )


if __name__ == "__main__":
    main()
