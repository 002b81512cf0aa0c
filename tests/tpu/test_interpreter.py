"""The kernels in Pallas's TPU interpreter, which finds races and bad reads, and fills new memory with NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.dispatch import runtime_tokens
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.support.traced_kernels import two_chunks_of_two_blocks
from trainer.evaluation.packing import Group, row_fields
from trainer.kernels import flash
from trainer.kernels.attention import reference_attention, visible_spans
from trainer.kernels.grouped_matmul import Tiles, pallas_grouped_matmul, reference_grouped_matmul
from trainer.kernels.lowering import Lowering
from trainer.kernels.matmul_blocks import Product, gradient_blocks, product_blocks
from trainer.spec.kernel_sizes import KernelSizes

pytestmark = pytest.mark.slow
STRICT = pltpu.InterpretParams(
    detect_races=True,
    random_seed=1,
    uninitialized_memory="nan",
    out_of_bounds_reads="raise",
)
# One for each parallel point of a case's largest grid. Two would share only the outermost axis, and so hide a
# race along any other.
CORES = 12
FOR_V4 = Lowering(is_interpreted=False, upcasts=False)


def at(sizes):
    return dataclasses.replace(FOR_V4, sizes=sizes)


def attention():
    """Three blocks of 128 with padding, documents across and within them, a window, and shared key heads."""
    segments = np.stack([np.repeat([1, 2, 3, 0], [150, 40, 90, 20]), np.ones(300, int)])
    spans = visible_spans(jnp.asarray(segments), 200)
    return flash.flash_attention, reference_attention, [(2, 300, heads, 32) for heads in (2, 1, 1)], spans, 2


def attention_with_gaps():
    """A context and three continuations, the last of which sees nothing in a whole block that it visits."""
    group = Group([1] * 70, [[1] * 100, [1] * 100, [1] * 30], [0, 1, 2])
    spans = jnp.asarray(row_fields([[group]], 1, 300, window=90)["spans"])
    return flash.flash_attention, reference_attention, [(1, 300, 1, 32)] * 3, spans, 1


def attention_in_large_blocks():
    """Two of 1,024, whose spans have gaps."""
    group = Group([1] * 700, [[1] * 600, [1] * 500], [0, 1])
    spans = jnp.asarray(row_fields([[group]], 1, 1900, window=None)["spans"])
    return flash.flash_attention, reference_attention, [(1, 1900, 1, 8)] * 3, spans, 1


def uneven_experts():
    """Within 3 MiB its blocks are 384 x 384, and so hang over both edges."""
    product, lowering = Product(16, 640, 640, 4), at(KernelSizes(512, False, 3))
    assert product_blocks(product, lowering) == gradient_blocks(product, lowering) == (384, 384)
    tiles = Tiles(jnp.array([0, 0, 2]), jnp.array(3))
    return pallas_grouped_matmul, reference_grouped_matmul, [(48, 640), (3, 640, 640)], tiles, 48


def experts():
    """Matrices of two blocks each way, a group with no tile, and a last tile that is not in use."""
    tiles = Tiles(jnp.array([0, 0, 2, 3, 3]), jnp.array(4))
    return pallas_grouped_matmul, reference_grouped_matmul, [(80, 1024), (4, 1024, 1024)], tiles, 64


@pytest.fixture
def faults_of(capfd):
    """Runs both passes of a kernel beside the reference. A race or a read out of bounds raises."""

    def run(case, lowering=FOR_V4, cores=CORES):
        kernel, reference, shapes, plan, used_rows = case()
        rng = np.random.default_rng(0)
        inputs = [rng.standard_normal(shape, np.float32) / shape[-1] ** 0.25 for shape in shapes]

        def both_passes(function, inputs):
            result, pull_back = jax.vjp(lambda *arrays: function(*arrays, plan)[:used_rows], *inputs)
            first, *others = pull_back(jnp.sin(jnp.arange(result.size)).reshape(result.shape))
            return result, first[:used_rows], *others

        expected = jax.jit(both_passes, static_argnums=0)(reference, inputs)
        with pltpu.force_tpu_interpret_mode(dataclasses.replace(STRICT, num_cores_or_threads=cores)):
            kernel = functools.partial(kernel, lowering=lowering)
            found = jax.device_get(jax.jit(both_passes, static_argnums=0)(kernel, inputs))
        if "RACE DETECTED" in (printed := capfd.readouterr().out):  # JAX 0.12 raises, and 0.10 only prints.
            raise RuntimeError(printed[:2000])
        faults = {
            "NaN": any(np.isnan(array).any() for array in found),
            "wrong": not all(np.allclose(*pair, 1e-4, 1e-4) for pair in zip(found, expected, strict=True)),
        }
        return {fault for fault, is_found in faults.items() if is_found}

    yield run
    pltpu.reset_tpu_interpret_mode_state()
    runtime_tokens.clear()  # or JAX raises a kernel's error again, in the next callback and at exit


@pytest.mark.parametrize(("case", "cores"), [(attention, CORES), (attention_with_gaps, 3), (experts, 4)])
@pytest.mark.long_except("experts")
def test_a_kernel_has_no_race_and_reads_only_what_is_in_bounds_and_was_written(faults_of, case, cores):
    assert faults_of(case, cores=cores) == set()


@pytest.mark.parametrize(
    ("case", "sizes", "cores"),
    [
        (attention, KernelSizes(128, True, 0), 4),
        (attention_with_gaps, KernelSizes(None, False, 0), 1),
        (attention_in_large_blocks, KernelSizes(1024, False, 0), 2),
        (uneven_experts, KernelSizes(512, False, 3), 2),
    ],
)
@pytest.mark.long_except("uneven_experts")
def test_nor_has_it_at_a_generations_own_sizes(faults_of, case, sizes, cores):
    assert faults_of(case, at(sizes), cores) == set()


@pytest.mark.parametrize(("is_fused", "cores"), [(True, 2), (False, 8)])
@pytest.mark.long_except("True-2")
def test_nor_has_attention_where_a_row_is_several_chunks(faults_of, monkeypatch, is_fused, cores):
    monkeypatch.setattr(flash, "choose_tiling", two_chunks_of_two_blocks)

    def with_spare_steps():
        """The second row's last chunk sees only itself."""
        spans = visible_spans(jnp.asarray(np.arange(500) >= [[0], [256]]), None)
        return (
            flash.flash_attention,
            reference_attention,
            [(2, 500, heads, 8) for heads in (2, 1, 1)],
            spans,
            2,
        )

    assert faults_of(with_spare_steps, at(KernelSizes(128, is_fused, 0)), cores) == set()


@pytest.mark.long
def test_a_summed_axis_that_the_cores_share_is_caught_as_a_race(faults_of):
    class SharingTheSum(Lowering):
        def call(self, body, name, results, *, summed_axes, **grid):
            # The keys' gradients are summed over two axes: the query heads, and their blocks.
            return super().call(body, name, results, summed_axes=1, **grid)

    def two_heads_in_two_blocks():
        shapes = [(1, 200, heads, 32) for heads in (2, 1, 1)]
        return flash.flash_attention, reference_attention, shapes, visible_spans(jnp.ones((1, 200)), None), 1

    with pytest.raises(RuntimeError, match="RACE DETECTED"):
        faults_of(two_heads_in_two_blocks, SharingTheSum(is_interpreted=False, upcasts=False), cores=4)


def test_an_accumulator_that_is_never_zeroed_is_caught_as_nan(faults_of, monkeypatch):
    def when(condition, real=pl.when):
        return lambda branch: None if branch.__name__ == "_begin" else real(condition)(branch)

    monkeypatch.setattr(pl, "when", when)

    assert faults_of(experts, cores=1) == {"NaN", "wrong"}


def test_a_block_index_past_the_end_is_caught(faults_of, monkeypatch):
    monkeypatch.setattr(flash, "_visited", lambda start, steps, step: start + step)  # not clamped

    with pytest.raises(Exception, match="Out-of-bounds block index"):
        faults_of(attention, cores=1)


def test_a_read_past_the_prefetched_scalars_is_caught(faults_of):
    class ReadingPastTheEnd(Lowering):
        def call(self, body, *arguments, **grid):
            def peeking(groups, *refs):
                refs[-1][...] += groups[pl.program_id(0) + groups.shape[0]]
                body(groups, *refs)

            return super().call(peeking, *arguments, **grid)

    with pytest.raises(Exception, match="Out-of-bounds read"):
        faults_of(experts, ReadingPastTheEnd(is_interpreted=False, upcasts=False), cores=1)
