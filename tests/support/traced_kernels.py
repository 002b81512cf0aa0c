"""Both passes of each Pallas kernel, traced for a TPU that is not here."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, use_abstract_mesh

from trainer.kernels import flash, grouped_matmul
from trainer.kernels.attention_blocks import Cut, Tiling
from trainer.kernels.grouped_matmul import Tiles
from trainer.kernels.lowering import Lowering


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


def at(sizes, mesh):
    return Lowering.for_device(mesh.abstract_device, sizes)


def two_chunks_of_two_blocks(q, k, lowering, window):
    """Stands in for `choose_tiling`, to cut up to 512 tokens as a row that is too long for VMEM is cut."""
    return Tiling(lowering, Cut(128, 2, 2), Cut(128, 2, 2), window, lowering.sizes.fuses_backward)


def attention(mesh, lowering=None, dtype=jnp.bfloat16, rows=1, length=65_536, heads=(4, 2), dim=256):
    arrays = [((rows, length, count, dim), dtype) for count in (*heads, heads[1])]
    return with_gradients(
        flash.flash_attention, mesh, lowering, arrays, lambda abstract: abstract((rows, length, 2), jnp.int32)
    )


def experts(mesh, lowering=None, dtype=jnp.bfloat16, tiles=16, matrices=(8, 4096, 4096)):
    arrays = [((tiles * 512, matrices[1]), dtype), (matrices, dtype)]
    return with_gradients(
        grouped_matmul.pallas_grouped_matmul,
        mesh,
        lowering,
        arrays,
        lambda abstract: Tiles(abstract((tiles,), jnp.int32), abstract((), jnp.int32)),
    )


def at_bundled_sizes(mesh, lowering=None):
    """A device's share of llama, palm and moe; and moe's rows in 8 experts of 1,408. Both ways round."""

    def both_ways(count, width):
        pairs = (2048, width), (width, 2048)
        return [experts(mesh, lowering, tiles=43, matrices=(count, *pair)) for pair in pairs]

    heads = [((32, 32), 128), ((16, 1), 256), ((16, 4), 128)]
    return {
        "Attention": [
            attention(mesh, lowering, rows=4, length=2048, heads=own, dim=dim) for own, dim in heads
        ],
        "Experts of 5,632": both_ways(1, 5632),
        "Experts of 1,408": both_ways(8, 1408),
    }
