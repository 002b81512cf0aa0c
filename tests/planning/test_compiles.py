"""The bundled recipes' steps, made small, on the real compiler of every generation."""

import pytest

from tests.support.cli import ROOT
from tests.support.tpu import small_tasks, tpu_compiler
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.traffic import Collective, bytes_by_kind, estimate_traffic
from trainer.spec.estimates.workload import Workload
from trainer.spec.recipe.loader import read_recipe

pytestmark = pytest.mark.tpu_compiler
ATTENTION = ["attention_backward", "attention_forward"]
# Heads of 64, 128 and 256.
SIZES = {
    "llama": "{dim: 256, heads: 4, kv_heads: 2, sliding_window: 100}",
    "moe": "{dim: 128, heads: 1, kv_heads: 1}",
    "palm": "{dim: 256, heads: 1}",
}


def small(name, accelerator, *overrides, slices=1):
    settings = [f"model={SIZES[name]}", "model={layers: 2, ffn_dim: 128}", "train.batch_size=8"]
    draft = read_recipe(
        ROOT / f"recipes/{name}.yml", [*settings, "data={sequence_length: 120, lanes: 1}", *overrides]
    )
    return Workload(draft.resolve().recipe, 259, parse_accelerator(accelerator), slices)


@pytest.fixture(scope="module")
def compile_all():
    def verdict_for(work):
        verdict = compile_one(work)
        traffic = {Collective(kind, tuple(axes)): size for (kind, axes), size in verdict["traffic"]}
        return verdict | {"traffic": bytes_by_kind(work, traffic)}

    with tpu_compiler() as compile_one:
        yield lambda workloads: list(map(verdict_for, workloads))


@pytest.mark.parametrize("accelerator", ["v3-8", "v4-8", "v5e-4", "v5p-8", "v6e-4"])
def test_each_model_compiles_in_bfloat16_with_its_pallas_kernels(compile_all, accelerator):
    workloads = [small(name, accelerator) for name in SIZES]

    llama, moe, palm = verdicts = compile_all(workloads)

    assert llama["pallas_calls"] == palm["pallas_calls"] == ATTENTION
    assert moe["pallas_calls"] == [*ATTENTION, "grouped_matmul", "grouped_matmul_gradient"]
    estimate = bytes_by_kind(workloads[1], estimate_traffic(workloads[1]))
    assert moe["traffic"]["all-to-all"] == pytest.approx(estimate["all-to-all"], 0.02)
    for work, verdict in zip(workloads, verdicts, strict=True):
        assert work.recipe.train.precision == "bfloat16"
        assert verdict["fits"]
        assert verdict["limit"] == pytest.approx(work.accelerator.usable_hbm_bytes, 1e-3)
        assert (verdict["weights"], verdict["optimizer"]) == pytest.approx(estimate_memory(work)[:2], 0.03)


def test_only_a_devices_share_of_the_gradients_crosses_between_slices(compile_all):
    work = small("llama", "v3-8", "mesh={data: 2, context: 2, tensor: 2}", "train.batch_size=64", slices=2)

    (verdict,) = compile_all([work])

    traffic = verdict["traffic"]
    assert 0 < traffic["between-slices"] <= 2 * verdict["weights"] < traffic["collective-permute"]


@pytest.mark.parametrize("accelerator", ["v3-8", "v5e-4"])
def test_each_tasks_step_compiles(compile_all, accelerator):
    for verdict in compile_all(
        Workload(recipe, 259, parse_accelerator(accelerator)) for recipe in small_tasks()
    ):
        assert verdict["fits"]
        assert verdict["pallas_calls"] == ATTENTION
