"""Count the products and grid steps of flash attention as it runs, and those of JAX's splash attention."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from tests.support.lowering import abstract_mesh, equations
from trainer.kernels.attention import visible_spans
from trainer.kernels.flash import flash_attention
from trainer.kernels.lowering import Lowering

DIM = 128
MAXTEXT_BLOCK = 2048  # every sa_block_* of its Llama 3.1 8B on v5e and v6e, with a fused backward pass
_PRODUCTS = 7  # two forward, and five backward


class Work(NamedTuple):
    over_causal: float  # the products' FLOPs, over those of a causal mask's half of the square
    grid_steps: float  # of both passes, for one head of one row


def web_documents(rows, length, seed=0):
    """Segment ids of documents laid end to end. Lengths are log-normal, with a mean of 476, about C4's."""
    lengths = np.random.default_rng(seed).lognormal(math.log(260), 1.1, rows * length).astype(int) + 1
    return np.searchsorted(lengths.cumsum(), np.arange(rows * length), side="right").reshape(rows, length)


def flash_work(family, segments, sizes=None, window=None):
    """Run both passes in the interpreter, tiled as on that generation, and add up what they execute."""
    flops, steps = [], []

    class Counting(Lowering):
        def dot(self, left, right, *, over=(1, 0)):
            jax.debug.callback(lambda: flops.append(2 * left.size * right.shape[1 - over[1]]))
            return super().dot(left, right, over=over)

        def call(self, *arguments, grid, **options):
            jax.debug.callback(steps.append, math.prod(grid))
            return super().call(*arguments, grid=grid, **options)

    chosen = Lowering.for_device(abstract_mesh(family).abstract_device, sizes)
    lowering = dataclasses.replace(Counting(**vars(chosen)), is_interpreted=True)

    @jax.jit
    def both_passes(x, segments):
        spans = visible_spans(segments, window)
        result, pull_back = jax.vjp(lambda x: flash_attention(x, x, x, spans, lowering, window), x)
        return pull_back(result)

    rows, length = segments.shape
    jax.block_until_ready(both_passes(jnp.zeros((rows, length, 1, DIM), jnp.bfloat16), segments))
    jax.effects_barrier()
    return Work(sum(flops) / (_PRODUCTS * rows * length**2 * DIM), int(sum(steps)) / rows)


def splash_work(length, block=MAXTEXT_BLOCK):
    """Its grids and its mask's active blocks do not depend on the documents."""
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")
    sizes = splash.BlockSizes(**{f"block_{name}": block for name in names}, use_fused_bwd_kernel=True)
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))])
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes)
    ids = jnp.zeros(length, jnp.int32)

    def loss(x):
        return kernel(x, x, x, splash.SegmentIds(ids, ids)).sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss))(jnp.zeros((1, length, DIM), jnp.bfloat16)).jaxpr
    steps = sum(math.prod(call.params["grid_mapping"].grid) for call in equations(jaxpr, "pallas_call"))
    forward, backward = (
        np.count_nonzero(info.block_mask) for info in (kernel.fwd_mask_info, kernel.dkv_mask_info)
    )
    return Work((2 * forward + 5 * backward) * 2 * block**2 / (_PRODUCTS * length**2), steps)
