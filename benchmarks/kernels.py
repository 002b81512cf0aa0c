"""What the TPU compiler says of the kernels: attention's memory, the experts' FLOPs, and where both compile.

`.tools/tpu/bin/python -m benchmarks.kernels`, after `scripts/test --tpu-compiler` has set that up.

Attention's memory is the temporaries of both passes, for one row. The experts' layer has 4,096 tokens on
each device, 2 experts for each token, and widths of 2,048 and 1,024. A kernel's FLOPs are those of the
tiles in use, and all else is the compiler's count. The useful FLOPs are the router's and the
chosen experts' products. The ratio rises where an expert gets fewer than 64 rows, since a tile has at
least 16.
"""

from trainer.planning.offline import abstract_devices, keep_offline

keep_offline()

# ruff: noqa: E402
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, make_single_device_sharding

from tests.support.lowering import equations
from trainer.kernels.attention import reference_attention, visible_spans
from trainer.kernels.choice import Kernels
from trainer.kernels.flash import flash_attention
from trainer.kernels.grouped_matmul import Tiles, pallas_grouped_matmul
from trainer.kernels.lowering import Lowering
from trainer.models.context import LayerSetup
from trainer.models.dispatch import tiles_of
from trainer.models.experts import MixtureOfExperts
from trainer.sharding import build_mesh, spec_of
from trainer.spec.accelerators import FAMILIES, Accelerator, parse_accelerator
from trainer.spec.kernel_sizes import RELEASED
from trainer.spec.parallelism.experts import expert_buffer
from trainer.spec.recipe.model import Model

V3 = abstract_devices(parse_accelerator("v3-8"))
TOKENS, TOP_K, DIM, FFN_DIM = 4096, 2, 2048, 1024


def compiled_with_gradients(function, device, dtype, shapes, integers):
    """`function` takes arrays of `shapes`, and then one of whole numbers."""

    def both_passes(*arrays):
        result, pull_back = jax.vjp(lambda *floats: function(*floats, arrays[-1]), *arrays[:-1])
        return pull_back(result)

    there = functools.partial(jax.ShapeDtypeStruct, sharding=make_single_device_sharding(device))
    arrays = [*(there(shape, dtype) for shape in shapes), there(integers, jnp.int32)]
    return jax.jit(both_passes).lower(*arrays).compile()


def compiled_attention(kernel, device, length, dim=128, dtype=jnp.bfloat16):
    def attend(q, k, v, segments):
        return kernel(q, k, v, visible_spans(segments, None))

    return compiled_with_gradients(attend, device, dtype, [(1, length, 8, dim)] * 3, (1, length))


def attention_memory():
    print("Attention on v3, both passes, 8 heads of 128, bfloat16: MiB of temporaries")
    flash = functools.partial(flash_attention, lowering=Lowering.for_device(V3[0], RELEASED))
    for length in (2048, 4096, 8192, 16384, 32768):
        kernels = (flash, reference_attention) if length <= 8192 else (flash,)
        ours, *plain = (
            compiled_attention(kernel, V3[0], length).memory_analysis().temp_size_in_bytes / 2**20
            for kernel in kernels
        )
        beside = f"; plain {plain[0]:,.0f}, {plain[0] / ours:.0f} times as much" if plain else ""
        print(
            f"  {length:6} tokens: {ours:6.1f}, {1024 * ours / length:.2f} for 1,024 tokens{beside}",
            flush=True,
        )


def expert_flops(experts, devices):
    sizes = Model(dim=DIM, layers=1, heads=16, kv_heads=16, ffn_dim=FFN_DIM, experts=experts)
    multiply = functools.partial(pallas_grouped_matmul, lowering=Lowering.for_device(V3[0], RELEASED))
    layer = nnx.eval_shape(
        lambda: MixtureOfExperts(LayerSetup(sizes, nnx.Rngs(0), Kernels(grouped_matmul=multiply)))
    )
    structure, mesh = nnx.graphdef(layer), build_mesh({"expert": devices}, V3[:devices])

    def on_mesh(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec_of(*axes)))

    def both_passes(weights, x, is_real):
        result, pull_back = jax.vjp(lambda w, x: nnx.merge(structure, w).mix(x, is_real)[0], weights, x)
        return result, pull_back(x)

    weights = {name: on_mesh(w.shape, w.dtype, *w.axes) for name, w in nnx.state(layer).items()}
    x, is_real = (
        on_mesh((devices, TOKENS, DIM), jnp.bfloat16, "batch"),
        on_mesh((devices, TOKENS), bool, "batch"),
    )
    with jax.set_mesh(mesh):
        traced = jax.jit(both_passes).trace(weights, x, is_real)
        counted = traced.lower().compile().cost_analysis()["flops"]
    # The compiler's count includes the kernels' estimates, which assume that every tile is used.
    calls = equations(traced.jaxpr.jaxpr, "pallas_call")
    estimated = sum(call.params["cost_estimate"].flops for call in calls)

    # What reaches the first device when all choose at random, laid out by the layer's own code.
    chosen = np.random.default_rng(0).random((devices * TOKENS, experts)).argsort()[:, :TOP_K].ravel()
    held, arrived = experts // devices, chosen[chosen < experts // devices]
    buffer = expert_buffer(sizes, TOKENS, devices)
    tiles = tiles_of(np.bincount(arrived, minlength=held), buffer.tile, buffer.rows)

    def over_useful(used_tiles, rows):
        kernels, outside = estimated * used_tiles / len(tiles.groups), counted - estimated
        return (kernels + outside) / (6 * DIM * (rows * 3 * FFN_DIM + TOKENS * experts))

    line = f"  {experts:2} experts on {devices}: {over_useful(int(tiles.used), len(arrived)):.3f}"
    if devices == 1:
        line += f"; with the worst routing: {over_useful(len(tiles.groups), len(arrived)):.3f}"
    print(line, flush=True)


def largest_blocks_everywhere():
    print("Both kernels at their largest blocks, in bfloat16 and float32")
    for family in FAMILIES.values():
        device = abstract_devices(Accelerator(family, 4))[0]
        lowering = Lowering.for_device(device)

        def multiply(x, matrices, groups, lowering=lowering):
            return pallas_grouped_matmul(x, matrices, Tiles(groups, groups[0]), lowering)

        for dtype in (jnp.bfloat16, jnp.float32):
            flash = functools.partial(flash_attention, lowering=lowering)
            for length, dim in ((2048, 128), (65_536, 256)):  # The backward pass is fused, and split.
                compiled_attention(flash, device, length, dim, dtype)
            for width in (1408, 5632):
                compiled_with_gradients(multiply, device, dtype, [(2048, 2048), (2, 2048, width)], (4,))
        print(f"  compile for {family.name}", flush=True)


if __name__ == "__main__":
    attention_memory()
    print(f"The experts' layer on v3, both passes, {TOKENS:,} tokens a device: FLOPs over the useful ones")
    for case in itertools.product((8, 64), (1, 8)):
        expert_flops(*case)
    largest_blocks_everywhere()
