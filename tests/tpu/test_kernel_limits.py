"""The kernels at their largest blocks on every generation, and a planted fault for each check."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding, PartitionSpec, use_abstract_mesh

from tests.support.lowering import ATTENTION, GROUPED_MATMUL, abstract_mesh, kernel_faults, lowered_kernels
from trainer.kernels import flash, grouped_matmul
from trainer.kernels.grouped_matmul import Tiles
from trainer.kernels.lowering import Lowering
from trainer.spec.accelerators import FAMILIES

V3 = abstract_mesh("v3")


def with_gradients(kernel, mesh, lowering, arrays, others):
    """Traced. The lowering is by default the one that a run would choose."""
    kernel = functools.partial(kernel, lowering=lowering or Lowering.for_device(mesh.abstract_device))

    def both_passes(arrays, others):
        result, pull_back = jax.vjp(lambda *arrays: kernel(*arrays, others), *arrays)
        return pull_back(result)

    def abstract(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    with use_abstract_mesh(mesh):
        return jax.jit(both_passes).trace([abstract(*each) for each in arrays], others(abstract))


def attention(mesh, lowering=None, dtype=jnp.bfloat16, rows=1, length=8192):
    arrays = [((rows, length, heads, 256), dtype) for heads in (4, 2, 2)]
    return with_gradients(
        flash.flash_attention, mesh, lowering, arrays, lambda abstract: abstract((rows, length, 2), jnp.int32)
    )


def experts(mesh, lowering=None, dtype=jnp.bfloat16, tiles=16):
    arrays = [((tiles * 512, 4096), dtype), ((8, 4096, 4096), dtype)]
    return with_gradients(
        grouped_matmul.pallas_grouped_matmul,
        mesh,
        lowering,
        arrays,
        lambda abstract: Tiles(abstract((tiles,), jnp.int32), abstract((), jnp.int32)),
    )


def everywhere(names, fault):
    return {(name, fault) for name in names}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_largest_blocks_lower_and_suit_every_generation(family, dtype):
    mesh = abstract_mesh(family)
    for kernel, names in ((attention, ATTENTION), (experts, GROUPED_MATMUL)):
        traced = kernel(mesh, dtype=dtype)
        assert lowered_kernels(traced, mesh) == names
        assert kernel_faults(traced, mesh) == set()


def test_a_block_that_is_no_whole_tile_does_not_lower(monkeypatch):
    monkeypatch.setattr(flash, "_LARGEST_BLOCK", 500)
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        lowered_kernels(attention(V3), V3)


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
    assert found == everywhere(ATTENTION | GROUPED_MATMUL if is_refused else (), "bfloat16 matmul")


def test_blocks_past_a_generations_vmem_are_caught(monkeypatch):
    # Of 2,048 x 2,048 in bfloat16: 8 MiB, which fills v4's 16 MiB only because it is buffered twice.
    monkeypatch.setattr(grouped_matmul, "_LARGEST_BLOCK_BYTES", 4096)
    v4, v5e = abstract_mesh("v4"), abstract_mesh("v5e")

    assert kernel_faults(experts(v4), v4) == everywhere(GROUPED_MATMUL, "VMEM")
    assert kernel_faults(experts(v5e), v5e) == set()


def test_scratch_that_padding_takes_past_vmem_is_caught():
    class WithColumn(Lowering):
        def call(self, body, *arguments, scratch_shapes, **grid):
            column = pltpu.VMEM((32_768, 1), jnp.float32)  # 128 KiB of values, in 16 MiB of tiles
            return super().call(
                lambda *refs: body(*refs[:-1]), *arguments, scratch_shapes=[*scratch_shapes, column], **grid
            )

    traced = attention(V3, WithColumn(is_interpreted=False, upcasts=True))

    assert kernel_faults(traced, V3) == everywhere(ATTENTION, "VMEM")


def test_prefetched_scalars_past_a_generations_smem_are_caught():
    v4 = abstract_mesh("v4")

    assert kernel_faults(experts(V3, tiles=4096), V3) == set()  # exactly 16 KiB
    assert kernel_faults(experts(V3, tiles=4097), V3) == everywhere(GROUPED_MATMUL, "SMEM")
    assert kernel_faults(attention(V3, rows=129), V3) == everywhere(ATTENTION, "SMEM")
    assert kernel_faults(attention(v4, rows=129), v4) == set()
