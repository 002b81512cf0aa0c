"""Every bundled recipe's real steps, at full size, lower for each TPU generation. Nothing is compiled.

Lowering catches a block that is off the 8 x 128 tiling, an operation that Mosaic lacks, and a kernel outside
`shard_map`. Only the TPU compiler can tell whether a step fits in HBM, which collectives it gets, whether
Mosaic accepts every reshape, and whether a kernel's intermediate values fit beside its blocks.
"""

from typing import get_args

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from podctl.deploy.hardware import sections_for
from podctl.deploy.vocabulary import ASSUMED_VOCABULARY
from tests.support.bundled import RECIPES
from tests.support.cli import ROOT
from tests.support.lowering import (
    FUSED_ATTENTION,
    GROUPED_MATMUL,
    abstract_mesh,
    kernel_faults,
    kernel_precisions,
    lowered_kernels,
)
from tests.support.roofline import intensities, ridge_of
from trainer.evaluation import programs
from trainer.evaluation.packing import row_fields
from trainer.models.abstract_model import AbstractModel
from trainer.models.decoder import PLAIN
from trainer.models.sampling import Sampling
from trainer.sharding import spec_of
from trainer.spec.accelerators import FAMILIES, Accelerator, parse_accelerator
from trainer.spec.estimates.costs import model_flops, performed_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.strategies import SAFE_SHARE, resolve
from trainer.spec.estimates.workload import Workload
from trainer.spec.parallelism.mesh import inference_mesh_shape
from trainer.spec.recipe.schema import Recipe
from trainer.tasks.encodings.examples import EXAMPLE_FIELDS
from trainer.training.step import StepFunctions


def workload(draft, family):
    """On as many devices as the recipe's `accelerator` has."""
    devices = parse_accelerator(draft.resolve().recipe.accelerator).devices
    pod = Accelerator(FAMILIES[family], devices // FAMILIES[family].devices_per_chip)
    return on_pod(draft, pod)


def on_pod(draft, pod):
    recipe = draft.resolve(sections_for(pod.name)).recipe
    return resolve(Workload(recipe, recipe.model.vocab_size or ASSUMED_VOCABULARY, pod))


def test_the_recipes_are_at_full_size_and_have_every_task(drafts):
    works = {name: workload(draft, "v3") for name, draft in drafts.items()}

    assert {work.recipe.task for work in works.values()} == set(
        get_args(Recipe.model_fields["task"].annotation)
    )
    assert {work.recipe.train.precision for work in works.values()} == {"bfloat16"}
    assert all(works[name].parameters > 6e9 for name in ("llama", "moe", "palm"))
    assert (
        works["sft"].parameters
        == works["ppo"].frozen_sizes["reward_model"].parameters
        == pytest.approx(1.54e9, 0.01)
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_each_usual_pod_unedited_and_with_the_same_batch(drafts, name):
    pods = [Accelerator(FAMILIES[family], chips) for family in ("v4", "v5e", "v6e") for chips in (16, 32, 64)]

    works = [on_pod(drafts[name], pod) for pod in (*pods, parse_accelerator("v3-128"))]

    for work in works:
        assert estimate_memory(work).total <= SAFE_SHARE * work.accelerator.usable_hbm_bytes, work.accelerator
    assert len({(work.tokens, work.recipe.lanes, work.recipe.optimizer.learning_rate) for work in works}) == 1


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_pretraining_on_a_whole_v6e_pod_recomputes_almost_nothing(drafts, name):
    work = on_pod(drafts[name], parse_accelerator("v6e-256"))

    assert model_flops(work) / performed_flops(work) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("family", ["v3", "v4", "v5e", "v5p", "v6e"])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.long_except("v3")
def test_the_steps_lower_with_kernels_that_suit_the_generation(drafts, name, family):
    work = workload(drafts[name], family)
    mesh = abstract_mesh(family, **work.mesh)
    program = StepFunctions(work.recipe, work.vocab_size, mesh)
    kernels = FUSED_ATTENTION | (GROUPED_MATMUL if work.recipe.model.experts else set())
    forward = kernels & {"attention_forward", "grouped_matmul"}
    steps = [(program.trace_train_step(), kernels), (program.trace_evaluation(), forward)]
    if work.recipe.has_rollouts:
        steps.append((program.trace_rollout(), forward))

    for traced, expected in steps:
        assert lowered_kernels(traced, mesh) == expected
        assert kernel_faults(traced, mesh) == set()
    # Only a v6e needs more FLOPs a byte than short rows give, or heads that fill half of each tile in HBM.
    is_short = family == "v6e" and (work.recipe.row_length < 2048 or work.recipe.model.head_dim < 128)
    assert (min(intensities(steps[0][0], mesh).values()) > ridge_of(mesh)) != is_short


EXAMPLES = ROOT / "recipes/examples"
OPTIONS = {
    "gemma with muon": [
        "model={preset: gemma3-27b, vocab_size: 262208}",
        "optimizer.name=muon",
        "train={z_loss: 1e-4, skip_spikes: true}",
        "mesh={fsdp: -1, tensor: 2}",
    ],
    "experts with muon": [
        "model={preset: moe-8x1b, activation: relu2, qk_norm: true}",
        "optimizer.name=muon",
        "mesh={data: 2, fsdp: -1, expert: 8}",
    ],
    "own code": [
        f"model={{layer: '{EXAMPLES}/layer.py:Layer', options: {{gated: true}}, activation: gelu}}",
        f"optimizer.factory={EXAMPLES}/optimizer.py:adamw",
        f"train.loss={EXAMPLES}/loss.py:focal",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["v3", "v6e"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.long_except("v3")
def test_the_options_that_no_recipe_has_lower_too(drafts, name, family):
    work = workload(drafts["llama"].with_overrides(OPTIONS[name]), family)
    mesh = abstract_mesh(family, **work.mesh)

    traced = StepFunctions(work.recipe, work.vocab_size, mesh).trace_train_step()

    assert lowered_kernels(traced, mesh) == FUSED_ATTENTION | (
        GROUPED_MATMUL if work.recipe.model.experts else set()
    )
    assert kernel_faults(traced, mesh) == set()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "precision"), [("v3", "bfloat16"), ("v3", "float32"), ("v5e", "float32")])
@pytest.mark.parametrize("name", ["llama", "moe", "palm"])
def test_eval_and_generate_lower_for_the_whole_pod(drafts, name, family, precision):
    work = workload(drafts[name], family)
    sizes, devices = work.recipe.model.for_inference(), work.accelerator.devices
    mesh = abstract_mesh(family, **inference_mesh_shape(sizes, devices))
    model, rules = AbstractModel(sizes, work.vocab_size, PLAIN, precision, mesh), Sampling(256, 0)

    def rows(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct((devices, *shape), dtype, sharding=NamedSharding(mesh, spec_of("batch")))

    packed = {name: rows(*field.shape[1:]) for name, field in row_fields([], 1, 2048, None).items()}
    prompts, step = dict.fromkeys(EXAMPLE_FIELDS, rows(1040)), np.int32(1)
    last = dict.fromkeys(("token", "padding", "seed"), rows()) | {"is_open": rows(dtype="bool")}
    score = programs.trace(programs.score_rows, model, (), (model.abstract, packed, step))
    first = programs.trace(programs.first_tokens, model, (rules,), (model.abstract, prompts, rows()))
    cache = first.out_info[1]
    later = programs.trace(programs.next_tokens, model, (rules,), (model.abstract, last, step, step, cache))

    of_experts = {"grouped_matmul"} if sizes.experts else set()
    for traced, own in ((score, {"attention_forward"}), (first, {"attention_forward"}), (later, set())):
        assert kernel_precisions(traced, mesh) == dict.fromkeys(own | of_experts, precision == "float32")
        assert kernel_faults(traced, mesh) == set()
