"""The kernels at their largest blocks on every generation, and a planted fault for each check."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import use_abstract_mesh

from podctl.deploy.hardware import Hardware
from podctl.operations.tune import kernel_candidates
from tests.support.lowering import (
    FUSED_ATTENTION,
    GROUPED_MATMUL,
    SPLIT_ATTENTION,
    abstract_mesh,
    kernel_faults,
    kernel_precisions,
    lowered_kernels,
)
from tests.support.roofline import intensities, ridge_of
from tests.support.traced_kernels import at, at_bundled_sizes, attention, experts
from trainer.kernels import grouped_matmul
from trainer.kernels.lowering import Lowering
from trainer.spec.accelerators import FAMILIES, Accelerator, family_of
from trainer.spec.kernel_sizes import RELEASED

V3 = abstract_mesh("v3")


def everywhere(names, fault):
    return {(name, fault) for name in names}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_largest_blocks_lower_and_suit_every_generation(family, dtype):
    mesh = abstract_mesh(family)
    short = functools.partial(attention, length=1024, dim=128)
    for kernel, names in ((attention, SPLIT_ATTENTION), (short, FUSED_ATTENTION), (experts, GROUPED_MATMUL)):
        traced = kernel(mesh, dtype=dtype)
        # Mosaic's own default rounds a float32 operand to bfloat16.
        assert kernel_precisions(traced, mesh) == dict.fromkeys(names, dtype == jnp.float32)
        assert kernel_faults(traced, mesh) == set()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_only_the_operands_type_decides_a_kernels_precision(dtype):
    with jax.default_matmul_precision("default" if dtype == jnp.float32 else "highest"):
        traced = attention(V3, dtype=dtype, length=1024, dim=128)
        assert kernel_precisions(traced, V3) == dict.fromkeys(FUSED_ATTENTION, dtype == jnp.float32)


@given(st.data())
@settings(max_examples=12)
def test_attention_of_any_shape_fits_every_generations_vmem_and_smem(data):
    mesh = abstract_mesh(data.draw(st.sampled_from(list(FAMILIES))))
    length = data.draw(st.integers(1, 9000) | st.sampled_from([2048, 32_768, 131_072]))
    rows, dim = (
        data.draw(st.integers(1, 2**18 // (length + 255))),
        data.draw(st.sampled_from([64, 80, 128, 256])),
    )
    dtype = data.draw(st.sampled_from([jnp.bfloat16, jnp.float32]))

    assert kernel_faults(attention(mesh, dtype=dtype, rows=rows, length=length, dim=dim), mesh) == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_generations_facts_are_those_of_jax(family):
    mesh, ours = abstract_mesh(family), FAMILIES[family]
    with use_abstract_mesh(mesh):
        chip = pltpu.get_tpu_info()

    assert family_of(mesh.abstract_device.device_kind) is ours
    assert (ours.vmem_mib << 20, ours.cores_per_device) == (chip.vmem_capacity_bytes, chip.num_cores)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bundled_sizes_and_a_width_of_1408_are_above_the_ridge_within_vmem(family):
    mesh = abstract_mesh(family)
    for traced in itertools.chain(*at_bundled_sizes(mesh).values()):
        assert min(intensities(traced, mesh).values()) > ridge_of(mesh)
        assert kernel_faults(traced, mesh) == set()


def test_the_released_blocks_are_far_below_a_v6es_ridge():
    mesh = abstract_mesh("v6e")

    found = intensities(experts(mesh, at(RELEASED, mesh), matrices=(1, 2048, 1408)), mesh)

    # Blocks of 512 x 1,024 and 1,024 x 128 are fetched at every step, and each result is written once.
    assert found["grouped_matmul"] == pytest.approx(1 / (1 / 512 + 1 / 128 + 1 / 2048))
    assert found["grouped_matmul"] / ridge_of(mesh) == pytest.approx(0.18, abs=0.01)


@pytest.mark.parametrize("family", ["v3", "v6e"])
@pytest.mark.long
def test_every_size_that_tuning_tries_lowers(family):
    mesh = abstract_mesh(family)
    for kernel, sizes in kernel_candidates(Hardware("tpu", 4, Accelerator(FAMILIES[family], 4))):
        if kernel == "attention":
            traced = attention(mesh, at(sizes, mesh), length=2048, dim=128)
            names = FUSED_ATTENTION if sizes.fuses_backward else SPLIT_ATTENTION
        else:
            traced, names = experts(mesh, at(sizes, mesh), matrices=(8, 2048, 5632)), GROUPED_MATMUL
        assert lowered_kernels(traced, mesh) == names
        assert kernel_faults(traced, mesh) == set()


@pytest.mark.parametrize(("family", "names"), [("v5p", SPLIT_ATTENTION), ("v5e", FUSED_ATTENTION)])
def test_the_backward_pass_is_not_fused_where_that_would_idle_a_core(family, names):
    mesh = abstract_mesh(family)
    assert intensities(attention(mesh, length=2048, heads=(16, 1)), mesh).keys() == names


def test_a_block_that_is_no_whole_tile_does_not_lower(monkeypatch):
    monkeypatch.setattr(grouped_matmul, "product_blocks", lambda *_: (500, 500))
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        lowered_kernels(experts(V3), V3)


def test_an_operation_that_mosaic_lacks_does_not_lower():
    class Sorting(Lowering):
        def dot(self, *tiles, **axes):
            return jnp.sort(super().dot(*tiles, **axes))

    with pytest.raises(NotImplementedError, match="sort"):
        lowered_kernels(experts(V3, Sorting(is_interpreted=False, upcasts=True)), V3)


def test_a_kernel_outside_shard_map_does_not_lower():
    mesh = abstract_mesh("v3", fsdp=8)
    with pytest.raises(NotImplementedError, match="shard_map"):
        lowered_kernels(attention(mesh), mesh)


def test_a_kernel_that_is_left_to_the_interpreter_does_not_count_as_lowered():
    assert lowered_kernels(experts(V3, Lowering(is_interpreted=True, upcasts=True)), V3) == set()


@pytest.mark.parametrize(("family", "is_refused"), [("v2", True), ("v3", True), ("v4", False)])
def test_a_bfloat16_matmul_is_caught_before_v4(family, is_refused):
    mesh, narrow = abstract_mesh(family), Lowering(is_interpreted=False, upcasts=False)
    found = kernel_faults(attention(mesh, narrow), mesh) | kernel_faults(experts(mesh, narrow), mesh)
    assert found == everywhere(SPLIT_ATTENTION | GROUPED_MATMUL if is_refused else (), "bfloat16 matmul")


def test_blocks_past_a_generations_vmem_or_past_their_own_limit_are_caught():
    class WithoutLimit(Lowering):
        vmem_limit_bytes = None

    v4, v5e, large = abstract_mesh("v4"), abstract_mesh("v5e"), dataclasses.replace(RELEASED, matmul_mib=96)

    assert kernel_faults(experts(v4, at(large, v4)), v4) == everywhere(GROUPED_MATMUL, "VMEM")
    assert kernel_faults(experts(v5e, at(large, v5e)), v5e) == set()
    unlimited = WithoutLimit.for_device(v5e.abstract_device, large)
    assert kernel_faults(experts(v5e, unlimited), v5e) == everywhere(GROUPED_MATMUL, "VMEM")


def test_scratch_that_padding_takes_past_vmem_is_caught():
    class WithColumn(Lowering):
        def call(self, body, *arguments, scratch_shapes, **grid):
            column = pltpu.VMEM((32_768, 1), jnp.float32)  # 128 KiB of values, in 16 MiB of tiles
            return super().call(
                lambda *refs: body(*refs[:-1]), *arguments, scratch_shapes=[*scratch_shapes, column], **grid
            )

    traced = attention(V3, WithColumn(is_interpreted=False, upcasts=True))

    assert kernel_faults(traced, V3) == everywhere(SPLIT_ATTENTION, "VMEM")


def test_prefetched_scalars_past_a_generations_smem_are_caught():
    v4 = abstract_mesh("v4")

    assert kernel_faults(experts(V3, tiles=4096), V3) == set()  # exactly 16 KiB
    assert kernel_faults(experts(V3, tiles=4097), V3) == everywhere(GROUPED_MATMUL, "SMEM")
    assert kernel_faults(attention(V3, rows=129, length=8192), V3) == everywhere(SPLIT_ATTENTION, "SMEM")
    assert kernel_faults(attention(v4, rows=129, length=8192), v4) == set()
