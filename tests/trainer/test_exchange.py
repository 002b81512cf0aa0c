"""The transports and the exchange. A CPU has no ragged all-to-all, so one is built from its documentation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

from tests.support.experts import (
    assert_matches_the_loop,
    compiled_layer,
    pallas,
    per_token_loop,
    random_case,
    sizes_with,
)
from tests.support.lowering import DEVICES, abstract_mesh
from tests.support.meshes import mesh_of
from trainer.kernels.grouped_matmul import reference_grouped_matmul
from trainer.models import exchange_check, experts
from trainer.models.exchange_check import check_exchange
from trainer.models.transport import Slices, choose_transport, padded, ragged
from trainer.sharding import per_device, per_replica
from trainer.spec.errors import WorkError


def as_documented(operand, output, *slices, axis_name, axis_index_groups):
    """Copy slice by slice. If the arguments break a rule of `ragged_all_to_all`, return NaN."""
    operands, starts, sizes, targets = jax.lax.all_gather((operand, *slices[:3]), axis_name)
    per_device, rows = len(slices[0]) // len(operands), jnp.arange(len(output))

    def receive(number, carried):
        result, writes, is_valid = carried
        sender, place = number // per_device, jax.lax.axis_index(axis_name) * per_device + number % per_device
        start, size, target = (table[sender, place] for table in (starts, sizes, targets))
        covered = (rows >= target) & (rows < target + size)
        is_valid &= (size == slices[3][number]) & (size == covered.sum())
        is_valid &= (start >= 0) & (start + size <= len(operand))
        result = jnp.where(covered, operands[sender][rows - target + start].T, result.T).T
        return result, writes + covered, is_valid

    result, writes, is_valid = jax.lax.fori_loop(0, len(slices[0]), receive, (output, 0 * rows, True))
    return jnp.where(is_valid & (writes.max() <= 1), result, jnp.nan)


@pytest.fixture
def choose(monkeypatch):
    """Let a test choose the transport. `ragged` runs JAX's own primitive, down to its lowering."""
    lowering = mlir.lower_fun(as_documented, multiple_results=False)
    mlir.register_lowering(jax.lax.ragged_all_to_all_p, lowering, platform="cpu")

    def use(transport):
        for module in (experts, exchange_check):
            monkeypatch.setattr(module, "choose_transport", lambda _: transport)

    return use


@functools.partial(jax.jit, static_argnums=0)
def on_each_device(transport, *arrays):
    def on_device(*arrays):
        operand, output, *slices = (array[0] for array in arrays)
        return transport((operand,), (output,), Slices(*slices), ("expert",))[0][None]

    return per_device(on_device, [("experts",)] * 6, ("experts",))(*arrays)


@pytest.mark.usefixtures("choose")
@pytest.mark.parametrize("transport", [padded, ragged])
def test_a_transport_copies_any_slices_and_leaves_the_other_rows_alone(transport):
    devices, slices, rows_in, rows_out = 4, 3, 40, 56
    for seed in range(40):
        rng = np.random.default_rng(seed)
        operand, output = (rng.standard_normal((devices, rows, 2), "f") for rows in (rows_in, rows_out))
        starts, sizes, targets = np.zeros((3, devices, devices, slices), np.int32)
        expected = output.copy()
        for receiver in range(devices):
            # Few distinct cuts give long slices and empty ones. The slices land in any order, with gaps.
            cuts = np.sort(rng.choice(rng.integers(0, rows_out + 1, 1 + seed), devices * slices + 1))
            for number, first, end in zip(rng.permutation(devices * slices), cuts, cuts[1:], strict=False):
                place = sender, _, _ = number // slices, receiver, number % slices
                size = min(max(end - first - rng.integers(2), 0), rows_in)
                start = rng.integers(rows_in - size + 1)
                starts[place], sizes[place], targets[place] = start, size, first
                expected[receiver, first : first + size] = operand[sender, start : start + size]
        tables = (table.reshape(devices, -1) for table in (starts, sizes, targets, sizes.swapaxes(0, 1)))

        with jax.set_mesh(mesh_of(expert=devices)):
            np.testing.assert_array_equal(on_each_device(transport, operand, output, *tables), expected)


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "dots", "gate", "full"])
@pytest.mark.long_except("dots")
def test_the_layer_matches_a_per_token_loop_over_the_ragged_all_to_all(choose, remat):
    choose(ragged)
    cases = [random_case(), random_case([0, 3, 6]), random_case([4, 5]), random_case(padded=True)]

    assert_matches_the_loop(sizes_with(), {"expert": 4}, pallas, cases, remat)


@pytest.mark.slow
@pytest.mark.parametrize("transport", [ragged, padded])
@pytest.mark.long_except("ragged")
def test_replicas_that_need_different_numbers_of_rounds_match_it_too(choose, transport):
    choose(transport)
    weights, x, is_real, d_result = random_case([4, 5])
    crowded = np.where(np.arange(x.shape[-1]) == 0, 0, x), x  # The first feature makes the favourites.
    run = compiled_layer(sizes_with(), reference_grouped_matmul)

    with jax.set_mesh(mesh_of(data=2, expert=4)):
        both = jax.jit(lambda xs: per_replica(lambda x: run(weights, x, is_real, d_result), xs))
        results, _, gradients = jax.device_get(both(np.stack(crowded)))

    expected = [per_token_loop(2, weights, x, is_real, d_result) for x in crowded]
    for actual, *wanted in zip(*map(jax.tree.leaves, ((results, gradients), *expected)), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=5e-5, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("family", DEVICES)
def test_the_ragged_transport_is_chosen_from_v4_on_unless_the_recipe_refuses_it(family):
    with jax.sharding.use_abstract_mesh(abstract_mesh(family, expert=4)):
        assert choose_transport(sizes_with()) is (padded if family in ("v2", "v3") else ragged)
        assert choose_transport(sizes_with(exchange="padded")) is padded


def forgets_the_output(operands, outputs, *rest):
    return ragged(operands, jax.tree.map(jnp.zeros_like, outputs), *rest)


def sends_one_slice_to_each_device(operands, outputs, slices, names):
    is_first = jnp.arange(len(slices.send_sizes)) % 2 == 0
    fewer = slices._replace(send_sizes=slices.send_sizes * is_first, recv_sizes=slices.recv_sizes * is_first)
    return ragged(operands, outputs, fewer, names)


@pytest.mark.slow
def test_the_check_passes_a_correct_ragged_all_to_all_and_skips_the_padded_one(choose):
    mesh = mesh_of(expert=4, tensor=2)
    assert check_exchange(sizes_with(), mesh, "bfloat16") == []

    choose(ragged)

    assert check_exchange(sizes_with(), mesh, "bfloat16") == [
        "the ragged all-to-all delivers every token to its experts and back"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [forgets_the_output, sends_one_slice_to_each_device])
@pytest.mark.long_except("forgets")
def test_the_check_stops_a_faulty_ragged_all_to_all(choose, faulty):
    choose(faulty)

    with pytest.raises(WorkError, match=r"delivered [\d,]+ tokens wrongly") as raised:
        check_exchange(sizes_with(), mesh_of(expert=4), "float32")

    assert "--set model.exchange=padded" in raised.value.hint
