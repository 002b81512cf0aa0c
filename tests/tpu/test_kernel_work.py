"""How much work the kernels do, and what they tell the compiler about it."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.attention_work import flash_work, splash_work, web_documents
from tests.support.lowering import FUSED_ATTENTION, GROUPED_MATMUL, SPLIT_ATTENTION, abstract_mesh
from tests.support.roofline import counted_costs
from tests.support.traced_kernels import at, at_bundled_sizes, attention
from trainer.spec.kernel_sizes import RELEASED, KernelSizes


def test_packed_rows_take_less_than_causal_work_in_no_more_steps_than_splash_attention():
    ours, splash = flash_work("v6e", web_documents(8, 2048)), splash_work(2048)

    assert 0.5 < ours.over_causal < 0.8
    assert ours.grid_steps <= splash.grid_steps
    assert splash == (2, 2)


@pytest.mark.parametrize(
    ("length", "window", "sizes", "blocks", "block"),
    [
        (2048, None, None, 8 * 9 // 2, 256),
        (2048, None, KernelSizes(1024, True, 0), 3, 1024),
        (4096, None, None, 8 * 9 // 2, 512),
        (4096, 512, None, 1 + 2 + 14 * 3, 256),
    ],
)
@pytest.mark.long_except("2048-None-None")
def test_a_row_of_one_document_takes_only_the_blocks_that_its_mask_touches(
    length, window, sizes, blocks, block
):
    work = flash_work("v6e", np.ones((1, length), int), sizes, window)

    assert work == (pytest.approx(2 * blocks * block**2 / length**2), 2)


@pytest.mark.parametrize("family", ["v3", "v6e"])
def test_every_kernels_cost_estimate_is_what_its_grid_computes_and_moves(family):
    mesh, names = abstract_mesh(family), set()
    long = [attention(mesh, length=32_768, dim=128), attention(mesh, dtype=jnp.float32, length=4096)]
    released = attention(mesh, at(RELEASED, mesh), length=8192)
    for traced in [*itertools.chain(*at_bundled_sizes(mesh).values()), *long, released]:
        for call, flops, moved in counted_costs(traced, mesh, used_tiles=1):
            name, estimate = call.params["name"], call.params["cost_estimate"]
            names.add(name)
            assert estimate.flops == flops, name
            # It leaves out that the spans are fetched for each head, and padded in HBM.
            assert estimate.bytes_accessed == pytest.approx(moved, rel=0.1), name
            assert (estimate.transcendentals > 0) == name.startswith("attention")
    assert names == FUSED_ATTENTION | SPLIT_ATTENTION | GROUPED_MATMUL
