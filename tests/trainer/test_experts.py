import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.experts import (
    EXPERTS,
    LENGTH,
    ROWS,
    assert_matches_the_loop,
    compiled_layer,
    pallas,
    per_token_loop,
    random_case,
    sizes_with,
)
from tests.support.meshes import MESHES_OF_8, mesh_of
from trainer.kernels.grouped_matmul import Tiles, reference_grouped_matmul
from trainer.models.dispatch import sort_by_expert, tiles_of
from trainer.models.routing import route, router_metrics
from trainer.spec.parallelism.experts import expert_buffer, grouped_rows


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES_OF_8, ids=str)
@pytest.mark.long_except("'expert': 2, 'tensor'", "'expert': 8", "'fsdp': 2, 'expert': 2, 'context'")
def test_every_mesh_matches_a_per_token_loop(mesh):
    cases = [random_case(), random_case([0, 3, 6]), random_case([4, 5]), random_case(padded=True)]
    assert_matches_the_loop(sizes_with(), mesh, reference_grouped_matmul, cases)


@pytest.mark.parametrize("mesh", [{}, {"expert": 4, "tensor": 2}], ids=str)
def test_the_pallas_kernel_matches_it_with_all_tokens_at_one_expert_and_with_none(mesh):
    sizes = sizes_with(experts_per_token=1, shared_experts=2)
    cases = [random_case(shared=2), random_case([5], shared=2), random_case([2], padded=True, shared=2)]
    weights, x, is_real, d_result = cases[0]

    assert expert_buffer(sizes, ROWS * LENGTH // 4, 4).may_overflow
    assert_matches_the_loop(sizes, mesh, pallas, [*cases, (weights, x, ~is_real, d_result)])


@pytest.mark.parametrize("multiply", [pallas, reference_grouped_matmul], ids=["pallas", "reference"])
def test_idle_experts_get_exactly_no_gradient(multiply):
    weights, x, _, d_result = random_case([0, 2])
    weights = {name: array[..., :4] if name == "router" else array[:4] for name, array in weights.items()}

    with jax.set_mesh(mesh_of()):
        run = compiled_layer(sizes_with(experts=4), multiply)
        _, totals, (gradients, _) = run(weights, x[:1, :8], np.ones((1, 8), bool), d_result[:1, :8])

    assert totals.load.tolist() == [8, 0, 8, 0]
    for name in ("gate", "up", "down"):
        assert np.asarray(gradients[name]).any(axis=(1, 2)).tolist() == [True, False, True, False]


@pytest.mark.parametrize("mesh", [{"data": 2}, {"expert": 2}], ids=str)
def test_a_capacity_drops_each_devices_latest_tokens_and_counts_them(mesh):
    weights, x, is_real, d_result = random_case([5])
    kept = (np.arange(ROWS * LENGTH) % 96 < 1.5 * 96 / EXPERTS).reshape(ROWS, LENGTH)
    run = compiled_layer(sizes_with(experts_per_token=1, capacity_factor=1.5), reference_grouped_matmul)

    with jax.set_mesh(mesh_of(**mesh)):
        result, totals, _ = run(weights, x, is_real, d_result)

    np.testing.assert_allclose(result, per_token_loop(1, weights, x, kept, d_result)[0], atol=1e-5)
    assert totals.dropped == (~kept).sum() == 156


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.3, 1.1])
@pytest.mark.long_except("0.3")
def test_a_capacity_drops_the_same_choices_whether_or_not_tokens_travel(factor):
    run = compiled_layer(sizes_with(capacity_factor=factor), pallas)

    def on_mesh(**sizes):
        with jax.set_mesh(mesh_of(**sizes)):
            return jax.device_get(run(*random_case([1, 2, 7], padded=True)))

    local, exchanged = on_mesh(fsdp=2), on_mesh(expert=2)

    assert local[1].dropped > 0
    for actual, expected in zip(*map(jax.tree.leaves, (exchanged, local)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-5, rtol=1e-5, equal_nan=False)


@pytest.mark.slow
def test_one_token_a_row_matches_the_loop_although_the_tensor_axis_cannot_split_it():
    weights, *arrays = random_case([4, 5])

    case = weights, *(array[:, :1] for array in arrays)

    assert_matches_the_loop(sizes_with(), {"expert": 4, "tensor": 2}, reference_grouped_matmul, [case])


def test_the_router_losses_follow_their_formulas_whatever_the_padding():
    logits = np.random.default_rng(0).standard_normal((1, 64, 4), "f")
    real = np.exp(np.float64(logits[0, :10]))
    shares = np.bincount(np.argsort(real)[:, -2:].ravel(), minlength=4) / 20

    for length in (16, 64):
        _, totals = jax.jit(route, static_argnums=(2, 3))(
            logits[:, :length], np.arange(length)[None] < 10, 2, True
        )
        metrics = router_metrics(jax.tree.map(lambda total: total[None], totals), 10)

        assert metrics == {
            "balance_loss": pytest.approx(4 * shares @ (real / real.sum(1, keepdims=True)).mean(0), 1e-6),
            "router_z_loss": pytest.approx((np.log(real.sum(1)) ** 2).mean(), 1e-6),
            "expert_load": pytest.approx(shares),
            "expert_load_max": pytest.approx(4 * shares.max()),
            "dropped_tokens": 0,
        }


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.integers(0, 1000))
def test_the_row_map_gives_each_choice_a_row_of_its_own_in_its_experts_tile(common, seed):
    experts = np.random.default_rng(seed).choice(common, (100, 2))
    is_real = experts < 5
    layout = grouped_rows(experts.size, 5)

    (rows, sources), loads = jax.device_get(
        jax.jit(sort_by_expert, static_argnums=(1, 2, 3))(experts, 5, *layout)
    )
    tiles = jax.device_get(tiles_of(loads, *layout))

    tile = rows[is_real] // (len(sources) // len(tiles.groups))
    assert sources[rows[is_real]].tolist() == np.flatnonzero(is_real).tolist()
    assert (sources < experts.size).sum() == is_real.sum()
    assert (rows[~is_real] == len(sources)).all()
    assert tiles.groups[tile].tolist() == experts[is_real].tolist()
    assert set(tile) | {0} == set(range(tiles.used))


@pytest.mark.parametrize(("inner", "outer"), [(24, 40), (1024, 600), (700, 1280)])
def test_the_grouped_matmul_matches_its_reference_across_blocks(inner, outer):
    rng = np.random.default_rng(0)
    x, d_result = (rng.standard_normal((96, width), "f") for width in (inner, outer))
    matrices = rng.standard_normal((4, inner, outer), "f") / np.float32(inner**0.5)
    d_result[80:] = 0

    def run(multiply, x, matrices, d_result):
        tiles = Tiles(jnp.array([0, 0, 0, 2, 2, 3]), jnp.array(5))
        result, pull_back = jax.vjp(lambda *pair: multiply(*pair, tiles), x, matrices)
        d_x, d_matrices = pull_back(d_result)
        return result[:80], d_x[:80], d_matrices

    kernels = (pallas, reference_grouped_matmul)
    both = (jax.jit(run, static_argnums=0)(multiply, x, matrices, d_result) for multiply in kernels)
    for found, expected in zip(*both, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5, equal_nan=False)
