"""Count the work of one full-size layer of experts, forward and backward, as it is traced for a TPU."""

import collections

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding, use_abstract_mesh

from tests.support.corpus import make_recipe
from tests.support.lowering import DEVICES, GROUPED_MATMUL, abstract_mesh, lowered_kernels
from trainer.kernels.choice import choose_kernels
from trainer.models.context import LayerSetup
from trainer.models.decoder import _remat_policy
from trainer.models.exchange_check import count_wrong_tokens
from trainer.models.experts import MixtureOfExperts
from trainer.models.transport import ragged
from trainer.sharding import per_replica, spec_of
from trainer.spec.parallelism.experts import expert_buffer, multiplied_rows

DIM, FFN_DIM, TOKENS = 2048, 5632, 4096
MODEL = make_recipe(model={"dim": DIM, "ffn_dim": FFN_DIM, "experts": 8}).model


def traced_layer(mesh, remat="dots", *, is_frozen=False):
    """With a data axis, each replica takes its gradient apart, as it does with accumulation."""
    with use_abstract_mesh(mesh):
        kernels = choose_kernels(MODEL, mesh.abstract_device)
        layer = nnx.eval_shape(lambda: MixtureOfExperts(LayerSetup(MODEL, nnx.Rngs(0), kernels)))

        def on_mesh(shape, dtype, *axes):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec_of(*axes)))

        def apply(weights, x):
            mixed, _ = nnx.merge(nnx.graphdef(layer), weights).mix(x, jnp.ones(x.shape[:2], bool))
            return mixed.sum(dtype=jnp.float32)

        def both_passes(weights, x):
            loss = jax.checkpoint(apply, policy=_remat_policy(remat))
            return jax.value_and_grad(loss, 1 if is_frozen else (0, 1))(weights, x)

        def by_replica(weights, x):
            return per_replica(lambda x: both_passes(weights, x), x.reshape(2, -1, TOKENS, DIM))

        dtype = jnp.bfloat16 if is_frozen else jnp.float32
        weights = {name: on_mesh(w.shape, dtype, *w.axes) for name, w in nnx.state(layer).items()}
        x = on_mesh((mesh.size // mesh.shape["tensor"], TOKENS, DIM), jnp.bfloat16, "batch")
        return jax.jit(by_replica if mesh.shape["data"] > 1 else both_passes).trace(weights, x)


def count(jaxpr, *, in_loops=False):
    """Count kernels by name, and other operations by primitive and by what they move."""
    counts = collections.Counter()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "pallas_call":
            counts[equation.params["name"]] += 1
        elif name != "while" or in_loops:  # An even routing has no further round.
            shape = equation.outvars[0].aval.shape if equation.outvars else ()
            kind = " experts" if FFN_DIM in shape else " tokens" if shape[-1:] == (DIM,) else ""
            counts[name.partition("-")[0] + kind] += 1
            for inner in jaxprs_in_params(equation.params):
                counts += count(inner, in_loops=in_loops)
    return counts


@pytest.mark.parametrize(
    ("remat", "sorts", "row_gathers", "exchanges", "products"),
    [("none", 2, 4, 4, 6), ("dots", 2, 4, 4, 6), ("gate", 2, 4, 4, 7), ("full", 4, 5, 5, 8)],
)
@pytest.mark.parametrize("expert", [8, 1])
def test_tokens_are_permuted_once_and_only_what_remat_drops_is_repeated(
    expert, remat, sorts, row_gathers, exchanges, products
):
    traced = traced_layer(abstract_mesh("v6e", fsdp=16 // expert, expert=expert), remat)

    counts = count(traced.jaxpr.jaxpr)

    assert (counts["sort"], counts["gather tokens"]) == (sorts, row_gathers)
    assert not [name for name in counts if name.startswith(("scatter", "all_to_all"))]
    assert counts["ragged_all_to_all tokens"] == (exchanges if expert > 1 else 0)
    assert (counts["grouped_matmul"], counts["grouped_matmul_gradient"]) == (products, 3)
    # No policy keeps the gathered weights. The router's is the only small gradient.
    assert (counts["all_gather experts"], counts["reduce_scatter experts"]) == (6, 3)
    assert counts["reduce_scatter"] == 1


def test_frozen_experts_get_no_gradient_in_any_round_and_are_not_kept_whole():
    traced = traced_layer(abstract_mesh("v6e", fsdp=2, expert=8), "none", is_frozen=True)

    counts = count(traced.jaxpr.jaxpr, in_loops=True)

    assert counts["grouped_matmul_gradient"] == counts["reduce_scatter experts"] == 0
    assert counts["all_gather experts"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("family", DEVICES)
@pytest.mark.long_except("v3", "v6e")
def test_the_layer_lowers_for_replicas_with_the_transport_of_the_generation(family):
    mesh = abstract_mesh(family, data=2, fsdp=2, expert=4, tensor=2)
    traced = traced_layer(mesh)

    counts = count(traced.jaxpr.jaxpr)

    assert lowered_kernels(traced, mesh) == GROUPED_MATMUL
    exchanges = counts["all_to_all tokens"], counts["ragged_all_to_all tokens"]
    assert exchanges == ((4, 0) if family in ("v2", "v3") else (0, 4))
    assert counts["reduce_scatter tokens"] == 2  # The tensor axis splits the stream and its gradient.


def test_the_start_up_check_lowers_with_the_ragged_all_to_all():
    with use_abstract_mesh(abstract_mesh("v6e", fsdp=32, expert=8)):
        lowered = count_wrong_tokens.trace(MODEL, "bfloat16", ragged).lower(lowering_platforms=("tpu",))

    assert "@ragged_all_to_all" in lowered.as_text()


def test_the_buffer_and_the_padding_are_small_beside_an_even_share():
    even_share = TOKENS * MODEL.experts_per_token

    assert expert_buffer(MODEL, TOKENS, 8).rows == 1.25 * even_share
    assert multiplied_rows(MODEL, TOKENS, 8) / even_share == pytest.approx(1.03, abs=0.005)
