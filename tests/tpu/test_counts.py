"""What every bundled recipe's real train step sends and computes, at full size, on pods of 16 to 256 chips.

The step is lowered for the TPU and partitioned, as `plan --no-compiler` does it. Nothing is executed.
"""

import json
import math
from typing import NamedTuple

import pytest

from podctl.deploy.hardware import sections_for
from podctl.deploy.vocabulary import ASSUMED_VOCABULARY
from tests.support.bundled import RECIPES
from tests.support.flops import step_flops
from trainer.planning import hlo
from trainer.planning.partitioner import lower_for_tpu, partition, tpu_mesh
from trainer.spec.accelerators import FAMILIES, Accelerator, parse_accelerator
from trainer.spec.estimates.costs import model_flops, performed_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.strategies import SAFE_SHARE, resolve
from trainer.spec.estimates.traffic import (
    BETWEEN_SLICES,
    Traffic,
    busiest_link_bytes,
    bytes_by_kind,
    estimate_traffic,
    minimum_traffic,
)
from trainer.spec.estimates.workload import StepWork, Workload
from trainer.training.step import StepFunctions

pytestmark = pytest.mark.slow
# chat's later stages have the model of its first, and the tasks of other recipes.
CHIPS = {"llama": (16, 64, 256), "moe": (16, 64, 256), "chat-sft": (16,), "chat-dpo": (16,)}
CASES = [
    (name, Accelerator(FAMILIES[family], chips).name)
    for name in RECIPES
    for chips in CHIPS.get(name, (16, 64))
    for family in ("v6e", "v5e", "v4", "v3")
]


class Counts(NamedTuple):
    traffic: Traffic
    float32_bytes: float  # the part of the traffic that is sent in float32
    float32_shapes: set[tuple[int, ...]]  # of all arrays on a device
    flops: float


@pytest.fixture(scope="module")
def count():
    """Generations that get the same mesh and settings have the same collectives, and share one count."""
    counted = {}

    def count_once(work):
        key = json.dumps(work.to_json()["recipe"])
        if key not in counted:
            mesh = tpu_mesh(work.accelerator.family, work.mesh)
            traced = StepFunctions(work.recipe, work.vocab_size, mesh).trace_train_step()
            text = partition(lower_for_tpu(traced, mesh), mesh.size)
            counted[key] = Counts(
                hlo.traffic(text, work.mesh),
                sum(sent for _, results, sent in hlo.transfers(text, work.mesh) if results[0].dtype == "f32"),
                {array.shape for array in hlo.arrays(text) if array.dtype == "f32"},
                step_flops(traced, work),
            )
        return counted[key]

    return count_once


def workload(draft, accelerator, *overrides, slices=1):
    recipe = draft.with_overrides(overrides).resolve(sections_for(accelerator)).recipe
    vocab_size = recipe.model.vocab_size or ASSUMED_VOCABULARY
    return resolve(Workload(recipe, vocab_size, parse_accelerator(accelerator), slices))


def allowed_excess(work):
    """The most that the step may send, over the analytic minimum for its mesh."""
    if work.mesh["tensor"] * work.mesh["context"] > 1:
        return 1.5  # The backward pass gathers the stream and the keys again, so that it need not keep them.
    if work.recipe.model.tied_embeddings and work.mesh["data"] > 1:
        return 1.25  # The table's two gradients are summed over the replicas separately.
    return 1.02


def sampling_flops(work):
    """A rollout is a forward pass, which is a third of plain training's FLOPs. It is another program."""
    plain = StepWork(work.recipe.model_copy(update={"task": "sft"}), work.vocab_size)
    return work.tokens * model_flops(plain) / plain.tokens / 3 if work.recipe.has_rollouts else 0


@pytest.mark.parametrize(("name", "accelerator"), CASES)
@pytest.mark.long_except("llama-v6e-256", "moe-v6e-256")
def test_the_step_fits_and_does_little_more_than_it_must(drafts, count, name, accelerator):
    work = workload(drafts[name], accelerator)

    counts = count(work)

    sent, estimate = sum(counts.traffic.values()), estimate_traffic(work)
    assert estimate_memory(work).total <= SAFE_SHARE * work.accelerator.usable_hbm_bytes
    assert 0.999 <= sent / sum(minimum_traffic(work).values()) <= allowed_excess(work)
    if name == "llama" and accelerator != "v5e-16":  # There, only a tensor axis makes room to keep products.
        assert allowed_excess(work) == 1.02
    assert sent == pytest.approx(sum(estimate.values()), 0.01)
    assert busiest_link_bytes(work, counts.traffic) == pytest.approx(busiest_link_bytes(work, estimate), 0.02)
    assert counts.float32_bytes < 0.01 * sent
    if work.weight_shards > 1:
        dim, table = work.recipe.model.dim, work.weights.table
        assert not [
            shape for shape in counts.float32_shapes if dim in shape and 1 <= math.prod(shape) / table < 1.02
        ]
    # The estimate also has the masked and padded parts of the kernels' blocks, which the count leaves out.
    share = (counts.flops + sampling_flops(work)) / performed_flops(work)
    assert (0.93 if work.recipe.model.experts else 0.96) < share < 1.03
    if accelerator == "v6e-256":
        assert model_flops(work) / max(counts.flops, performed_flops(work)) >= 0.95


@pytest.mark.parametrize("name", ["llama", "moe"])
@pytest.mark.long_except("llama")
def test_gradients_cross_between_slices_once_a_step_whatever_the_accumulation(drafts, count, name):
    mesh = f"mesh={{data: 2, fsdp: -1, expert: {8 if name == 'moe' else 1}}}"
    works = [workload(drafts[name], "v6e-64", mesh, f"train.accumulation={n}", slices=2) for n in (1, 4)]

    once, accumulated = (bytes_by_kind(work, count(work).traffic) for work in works)

    # Each of a slice's 64 devices sends half of its bfloat16 shard to be summed, and half of the sum back.
    assert once[BETWEEN_SLICES] == pytest.approx(2 * works[0].parameters / 64, 0.01)
    assert accumulated[BETWEEN_SLICES] == pytest.approx(once[BETWEEN_SLICES], 0.01)
    assert accumulated["all-gather"] == pytest.approx(4 * once["all-gather"], 0.01)
