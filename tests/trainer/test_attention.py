import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.meshes import INTERPRETED, mesh_of
from tests.support.traced_kernels import two_chunks_of_two_blocks
from trainer.kernels.attention import attend, reference_attention, visible_spans
from trainer.kernels.attention_blocks import active_blocks, plan_visits
from trainer.kernels.flash import flash_attention
from trainer.kernels.lowering import Lowering
from trainer.spec.kernel_sizes import RELEASED, KernelSizes

flash = functools.partial(flash_attention, lowering=INTERPRETED)


def packed(rng, rows, length):
    """Rows of one to seven documents, some ending in padding."""
    segments = np.empty((rows, length), np.int32)
    for row in segments:
        row[:] = 1 + np.digitize(range(length), np.sort(rng.integers(length, size=rng.integers(7))))
        row[rng.integers(length // 2, 2 * length) :] = 0
    return segments


def mask_of(segments, window):
    distance = np.subtract.outer(*[np.arange(segments.shape[1])] * 2)
    return (segments[:, :, None] == segments[:, None]) & (distance >= 0) & (distance < (window or np.inf))


def random_inputs(rng, rows, length, heads, kv_heads, dim):
    """q, k, v and the result's gradient."""
    counts = (heads, kv_heads, kv_heads, heads)
    return [rng.standard_normal((rows, length, count, dim), np.float32) for count in counts]


def with_gradients(kernel, window=None):
    @jax.jit
    def run(q, k, v, d_result, segments):
        result, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, visible_spans(segments, window)), q, k, v)
        return result, *pull_back(d_result)

    return run


def assert_agree(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(one), other, atol=tolerance, rtol=tolerance, equal_nan=False)


@given(st.integers(0, 1000), st.integers(1, 96), st.none() | st.integers(1, 40))
def test_spans_and_visits_are_exactly_the_mask_and_its_blocks_that_hold_anything(seed, start, window):
    segments = packed(np.random.default_rng(seed), 2, 96)
    segments[1, start:] = 0
    mask = mask_of(segments, window)
    spans = np.asarray(visible_spans(segments, window))

    of_queries, of_keys = plan_visits(spans, 8, 12, 96)

    np.testing.assert_array_equal((spans[..., :1] <= np.arange(96)) & (np.arange(96) <= spans[..., 1:]), mask)
    needed = mask.reshape(2, 12, 8, 8, 12).any(axis=(2, 4))
    for visits, blocks in ((of_queries, needed), (of_keys, needed.swapaxes(1, 2))):
        visited = [list(range(first, first + steps)) for first, steps in zip(*np.array(visits), strict=True)]
        assert visited == [np.flatnonzero(row).tolist() for row in blocks.reshape(-1, blocks.shape[-1])]


@given(st.integers(0, 1000), st.none() | st.integers(1, 60), st.booleans())
def test_the_active_blocks_hold_the_whole_mask_and_those_left_unmasked_are_wholly_visible(
    seed, window, has_gaps
):
    rng, keys = np.random.default_rng(seed), np.arange(96)
    spans = np.asarray(visible_spans(packed(rng, 2, 96), window))
    mask = (spans[..., :1] <= keys) & (keys <= spans[..., 1:])
    if has_gaps:
        gap = np.minimum(np.sort(rng.integers(96, size=2)), spans[..., 1:])
        spans = np.concatenate([spans, gap], axis=-1)
        mask &= (keys < gap[..., :1]) | (gap[..., 1:] <= keys)

    start, end, whole_start, whole_end = np.split(np.asarray(active_blocks(spans, 8, 6)), 4, axis=-1)

    by_block, blocks = mask.reshape(2, 12, 8, 16, 6), np.arange(16)
    active, unmasked = (start <= blocks) & (blocks < end), (whole_start <= blocks) & (blocks < whole_end)
    needed, whole = by_block.any(axis=(2, 4)), by_block.all(axis=(2, 4))
    assert (needed <= active).all()
    assert (unmasked <= whole).all()
    assert has_gaps or (np.array_equal(active, needed) and np.array_equal(unmasked, whole))


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "dim", "window"),
    [
        (1, 1, 1, 64, None),
        (77, 3, 3, 24, 1),
        (300, 4, 2, 64, None),
        (641, 4, 1, 128, 150),
        (700, 2, 1, 256, None),
        (1501, 2, 2, 64, 600),
    ],
)
@pytest.mark.long_except("77-", "641-")
def test_the_kernel_matches_its_reference_over_random_packings(length, heads, kv_heads, dim, window):
    rng = np.random.default_rng(length)
    kernel, reference = with_gradients(flash, window), with_gradients(reference_attention, window)
    extremes = np.array([[0] * length, range(1, length + 1)], np.int32)
    for segments in [extremes, *(packed(rng, 2, length) for _ in range(2))]:
        inputs = random_inputs(rng, 2, length, heads, kv_heads, dim)
        assert_agree(kernel(*inputs, segments), reference(*inputs, segments))


def test_the_fused_backward_pass_matches_it_where_a_device_has_only_some_of_the_queries():
    rng, lowering = np.random.default_rng(2), Lowering(True, False, KernelSizes(128, True, 0))
    inputs, segments = random_inputs(rng, 2, 400, 4, 2, 16), packed(rng, 2, 400)
    segments[0] = 1
    fused = functools.partial(attend, functools.partial(flash_attention, lowering=lowering))
    expected = with_gradients(reference_attention, 200)(*inputs, segments)

    with jax.set_mesh(mesh_of(context=2)):
        assert_agree(with_gradients(fused, 200)(*inputs, segments), expected)


@pytest.mark.parametrize("is_fused", [False, True])
def test_it_matches_where_a_row_is_several_chunks_of_several_blocks(is_fused, monkeypatch):
    monkeypatch.setattr("trainer.kernels.flash.choose_tiling", two_chunks_of_two_blocks)
    rng, lowering = np.random.default_rng(3), Lowering(True, False, KernelSizes(128, is_fused, 0))
    kernel = with_gradients(functools.partial(flash_attention, lowering=lowering))
    reference = with_gradients(reference_attention)
    for _ in range(5):
        inputs, segments = random_inputs(rng, 3, 500, 4, 2, 16), packed(rng, 3, 500)
        segments[rng.integers(3)] = np.arange(500) >= rng.choice([0, 256])
        assert_agree(kernel(*inputs, segments), reference(*inputs, segments))


@pytest.mark.parametrize("upcasts", [False, True])
def test_bfloat16_stays_bfloat16_and_close(upcasts):
    rng = np.random.default_rng(0)
    inputs = [array.astype(jnp.bfloat16) for array in random_inputs(rng, 1, 300, 2, 1, 64)]
    segments = packed(rng, 1, 300)

    found = with_gradients(functools.partial(flash_attention, lowering=Lowering(True, upcasts)))(
        *inputs, segments
    )

    assert {array.dtype.name for array in found} == {"bfloat16"}
    assert_agree(found, with_gradients(reference_attention)(*map(np.float32, inputs), segments), 3e-2)


@pytest.mark.parametrize("sizes", [RELEASED, KernelSizes(128, True, 0)], ids=str)
def test_another_document_changes_no_bit_and_blocks_between_documents_are_never_read(sizes):
    run = with_gradients(functools.partial(flash_attention, lowering=Lowering(True, False, sizes)))
    rng = np.random.default_rng(0)
    segments = np.repeat([[1, 2, 3, 4, 5]], [128, 72, 250, 62, 128], axis=1)
    inputs, own = random_inputs(rng, 1, 640, 2, 1, 64), slice(200, 450)
    changed = [100 * array for array in random_inputs(rng, 1, 640, 2, 1, 64)]
    for new, old in zip(changed, inputs, strict=True):
        new[:, own] = old[:, own]
        # In blocks of 128 that the document does not touch. Masking these would still spread their NaN.
        new[:, :128] = new[:, 512:] = np.nan

    for before, after in zip(run(*inputs, segments), run(*changed, segments), strict=True):
        assert np.array_equal(before[:, own], after[:, own])


@pytest.mark.parametrize(
    ("sizes", "kv_heads"), [({"fsdp": 2, "context": 2, "tensor": 2}, 2), ({"context": 4, "tensor": 2}, 1)]
)
def test_a_mesh_changes_nothing(sizes, kv_heads):
    rng = np.random.default_rng(1)
    inputs, segments = random_inputs(rng, 2, 660, 4, kv_heads, 64), packed(rng, 2, 660)
    segments[0] = 1
    expected = with_gradients(reference_attention, 400)(*inputs, segments)

    with jax.set_mesh(mesh_of(**sizes)):
        assert_agree(with_gradients(functools.partial(attend, flash), 400)(*inputs, segments), expected)
