"""Reading collectives from a program's text, checked against programs whose collectives are known."""

import math

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec, use_abstract_mesh

from trainer.planning import hlo
from trainer.planning.partitioner import lower_for_tpu, partition, tpu_mesh
from trainer.spec.accelerators import FAMILIES

MESH = {"data": 2, "fsdp": 4, "expert": 2}


def traffic_of(function, sizes, before, after):
    """The function takes a bfloat16 matrix of 512 by 512, and `before` and `after` split its rows."""
    mesh = tpu_mesh(FAMILIES["v6e"], sizes)
    given, returned = (NamedSharding(mesh, PartitionSpec(axes or None)) for axes in (before, after))
    with use_abstract_mesh(mesh):
        matrix = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16, sharding=given)
        traced = jax.jit(function, out_shardings=returned).trace(matrix)
    return hlo.traffic(partition(lower_for_tpu(traced, mesh), mesh.size), sizes)


def on_each_device(function):
    return jax.shard_map(function, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([2, 4, 8]), min_size=3, max_size=3), st.data())
def test_the_partitioners_own_gather_has_the_axes_and_bytes_that_the_shardings_imply(shape, data):
    sizes = dict(zip(MESH, shape, strict=True))
    order, kept = data.draw(st.permutations(list(sizes))), data.draw(st.integers(0, 2))
    gathered = tuple(axis for axis in sizes if axis in order[kept:])

    traffic = traffic_of(jnp.sin, sizes, tuple(order), tuple(order[:kept]))

    result_bytes = 2 * 512 * 512 // math.prod(sizes[axis] for axis in order[:kept])
    assert traffic == {("all-gather", gathered): result_bytes - 2 * 512 * 512 // math.prod(shape)}


def test_each_kind_counts_as_a_ring_in_its_own_type_and_as_often_as_its_loop_runs():
    def layer(x, _):
        x = jax.lax.psum(x, ("data", "expert"))
        x = jax.lax.all_to_all(x, "fsdp", 0, 0, tiled=True)
        x = jax.lax.ppermute(x, "expert", [(0, 1), (1, 0)])
        return jnp.tile(jax.lax.psum_scatter(x.astype("float32"), "data", tiled=True), (2, 1)).astype(
            x.dtype
        ), None

    def model(x):
        x = jax.lax.scan(layer, x, length=5)[0]
        return jax.lax.while_loop(lambda x: x[0, 0] < 3, lambda x: jax.lax.psum(x, "fsdp"), x)

    traffic = traffic_of(on_each_device(model), MESH, (), ())

    size = 5 * 2 * 512 * 512
    assert traffic == {
        ("all-reduce", ("data", "expert")): 2 * size * 3 / 4,
        ("all-to-all", ("fsdp",)): size * 3 / 4,
        ("collective-permute", ("expert",)): size,
        ("reduce-scatter", ("data",)): 2 * size / 2,
    }


@pytest.mark.parametrize("rows", [(512, 640), (640, 512)])
def test_a_ragged_exchange_sends_its_smaller_buffer(rows):
    def exchange(x):
        sent, room = (jnp.resize(x, (count, 512)) for count in rows)
        sizes = jnp.full(4, 128)
        offsets = jnp.cumsum(sizes) - sizes
        return jax.lax.ragged_all_to_all(sent, room, offsets, sizes, offsets, sizes, axis_name="fsdp")

    assert traffic_of(on_each_device(exchange), MESH, (), ()) == {
        ("all-to-all", ("fsdp",)): 2 * 512 * 512 * 3 / 4
    }


@pytest.mark.parametrize(
    ("groups", "axes", "devices"),
    [
        ("{}", ("data", "fsdp", "expert"), 16),
        ("{{0,8},{1,9}}", ("data",), 2),
        ("[2,8]<=[8,2]T(1,0)", ("data", "fsdp"), 8),
        ("mesh['a'=8,'b'=2] {'a':(2)4}", ("fsdp",), 4),
        ("mesh['a'=8,'b'=2] {'a':(1)2,'b'}", ("data", "expert"), 4),
        ("mesh['a'=2,'b'=8], device_ids=([8,2]T(1,0)) {'a'}", ("expert",), 2),
        ("mesh['a'=8,'b'=2], device_ids=(0,8,1,9,2,10,3,11,4,12,5,13,6,14,7,15) {'b'}", ("data",), 2),
    ],
)
def test_every_way_of_writing_replica_groups_is_read(groups, axes, devices):
    line = f"%part = f32[1] reduce-scatter(%x), replica_groups={groups}, to_apply=%add"
    text = f"ENTRY %main () -> f32[1] {{\n  {line}\n}}"

    assert hlo.traffic(text, MESH) == {("reduce-scatter", axes): 4 * (devices - 1)}


@pytest.mark.parametrize(
    "comparison",
    [
        "%n = u32[] get-tuple-element(%p), index=0\n  %less = pred[] compare(%n, %six)",
        "%less = pred[] compare(%p#0, %six)",
    ],
)
def test_a_compiled_loop_counts_by_its_stride_and_an_overlapped_transfer_once(comparison):
    text = """\
%start (p: bf16[1,8]) -> bf16[4,8] {
  %g = bf16[4,8] all-gather(%p), channel_id=1, replica_groups=[2,4]<=[8], frontend_attributes={chain_id="0"}
}
%below (p: (u32[], f32[8])) -> pred[] {
  %six = u32[] constant(6)
  COMPARISON
}
%unrolled (p: (u32[], f32[8])) -> (u32[], f32[8]) {
  %two = u32[] constant(2)
  %next = u32[] add(%n, %two)
  %again = bf16[4,8] fusion(%x), calls=%start
  %kernel = f32[8] custom-call(%x), frontend_attributes={kernel_metadata={
}}
  %sum = f32[8] all-reduce(%x), replica_groups=mesh['a'=4,'b'=2] {'b'}, to_apply=%add
  ROOT %result = (u32[], f32[8]) tuple(%next, %sum)
}
ENTRY %main (x: f32[8]) -> f32[8] {
  %first = bf16[4,8] fusion(%x), calls=%start
  %loop = (u32[], f32[8]) while(%x), condition=%below, body=%unrolled
}
"""
    traffic = hlo.traffic(text.replace("COMPARISON", comparison), {"fsdp": 4, "tensor": 2})

    assert traffic == {("all-gather", ("fsdp", "tensor")): 48, ("all-reduce", ("tensor",)): 3 * 32}
