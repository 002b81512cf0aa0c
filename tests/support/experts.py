"""A small layer of experts, and a loop over its tokens that computes the same."""

import functools

import jax
import numpy as np
from flax import nnx

from tests.support.corpus import make_recipe
from tests.support.meshes import INTERPRETED, mesh_of
from trainer.kernels.choice import Kernels
from trainer.kernels.grouped_matmul import pallas_grouped_matmul
from trainer.models.context import LayerSetup
from trainer.models.decoder import _remat_policy
from trainer.models.experts import MixtureOfExperts
from trainer.sharding import after

pallas = functools.partial(pallas_grouped_matmul, lowering=INTERPRETED)
ROWS, LENGTH, DIM, EXPERTS = 8, 24, 16, 8


def sizes_with(**model):
    return make_recipe(model={"dim": DIM, "ffn_dim": 8, "experts": EXPERTS, **model}).model


def compiled_layer(sizes, multiply, remat=None):
    """(weights, x, is_real, the result's gradient) -> result, totals, gradients"""
    structure = nnx.graphdef(
        nnx.eval_shape(
            lambda: MixtureOfExperts(LayerSetup(sizes, nnx.Rngs(0), Kernels(grouped_matmul=multiply)))
        )
    )

    @jax.jit
    def run(weights, x, is_real, d_result):
        def layer(weights, x):
            return nnx.merge(structure, weights).mix(x, is_real)

        if remat:
            layer = jax.checkpoint(layer, policy=_remat_policy(remat))
        result, pull_back, totals = jax.vjp(layer, weights, x, has_aux=True)
        return result, totals, pull_back(after(result, d_result))  # A loss would depend on the result too.

    return run


def random_case(favoured=(), *, padded=False, shared=0):
    """Every token chooses among the `favoured` experts, if there are any."""
    rng = np.random.default_rng(len(favoured))

    def matrices(*count, width=8):
        shapes = {"gate": (DIM, width), "up": (DIM, width), "down": (width, DIM)}
        return {name: 0.3 * rng.standard_normal((*count, *shape), "f") for name, shape in shapes.items()}

    weights = {"router": 0.3 * rng.standard_normal((DIM, EXPERTS), "f"), **matrices(EXPERTS)}
    weights |= {"shared": matrices(width=8 * shared)} if shared else {}
    x, d_result = rng.standard_normal((2, ROWS, LENGTH, DIM), "f")
    x[..., 0] = 1
    weights["router"][0, list(favoured)] += 12
    is_real = np.arange(LENGTH) < (np.arange(ROWS)[:, None] * 3 if padded else np.full((ROWS, 1), LENGTH))
    return weights, x, is_real, d_result


@functools.partial(jax.jit, static_argnums=0)
def per_token_loop(top_k, weights, x, is_real, d_result):
    def swiglu(token, of):
        return (jax.nn.silu(token @ of["gate"]) * (token @ of["up"])) @ of["down"]

    def one_token(weights, token, real):
        gates, chosen = jax.lax.top_k(jax.nn.softmax(token @ weights["router"]), top_k)
        gates /= gates.sum() if top_k > 1 else 1
        experts = [{name: weights[name][index] for name in ("gate", "up", "down")} for index in chosen]
        routed = real * sum(gate * swiglu(token, expert) for gate, expert in zip(gates, experts, strict=True))
        return routed + (swiglu(token, weights["shared"]) if "shared" in weights else 0)

    def layer(weights, x):
        tokens = (x.reshape(-1, DIM), is_real.ravel())
        return jax.lax.map(lambda one: one_token(weights, *one), tokens).reshape(x.shape)

    result, pull_back = jax.vjp(layer, weights, x)
    return result, pull_back(d_result)


def assert_matches_the_loop(sizes, mesh, multiply, cases, remat=None):
    run = compiled_layer(sizes, multiply, remat)
    for case in cases:
        expected = per_token_loop(sizes.experts_per_token, *case)
        with jax.set_mesh(mesh_of(**mesh)):
            result, totals, gradients = jax.device_get(run(*case))
        for found, wanted in zip(*map(jax.tree.leaves, ((result, gradients), expected)), strict=True):
            np.testing.assert_allclose(found, wanted, atol=5e-5, rtol=1e-5, equal_nan=False)
        assert (totals.load.sum(), totals.dropped) == (case[2].sum() * sizes.experts_per_token, 0)
