"""The memory estimate picks the default remat policy, so it must not be low."""

import itertools
from typing import get_args

import jax
import pytest

from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.lowering import abstract_mesh, equations
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.estimates.activations import Activations
from trainer.spec.estimates.memory import checkpoint_bytes, estimate_memory
from trainer.spec.estimates.strategies import SAFE_SHARE, resolve
from trainer.spec.estimates.workload import Workload
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.recipe.model import Remat
from trainer.training.step import StepFunctions

GIB = 2**30
LAYERS, VOCABULARY = 7, 2816  # The loss has 11 chunks, so a scan's length says what it is over.
SIZES = {"dim": 256, "layers": LAYERS, "heads": 4, "kv_heads": 2, "head_dim": 128, "ffn_dim": 768}
GEMMA = {"post_norms": True, "qk_norm": True, "activation": "gelu_tanh"}
CASES = {
    "llama": {"mesh": {"fsdp": 2, "tensor": 2}},
    "gemma": {"model": GEMMA, "mesh": {"fsdp": 2, "context": 2}},
    "palm": {"model": {"parallel_block": True, "kv_heads": 1, "activation": "gelu"}},
    "olmo": {"model": {"reordered_norms": True, "qk_norm": True, "activation": "relu2"}},
    "plain attention": {"model": {"attention": "reference"}, "train": {"precision": "float32"}},
    "lora": {"lora": {}, "model": {"qkv_bias": True, "activation": "relu"}},
    "dpo": {"task": "dpo", "train": {"accumulation": 2}},
    "experts": {"model": {"experts": 8, "shared_experts": 1}, "mesh": {"fsdp": 1, "expert": 4}},
    "local experts": {"model": {"experts": 4, **GEMMA}, "mesh": {"fsdp": 2, "tensor": 2}},
}


def small_workload(remat, model=(), train=(), **sections):
    recipe = make_recipe(
        model=SIZES | dict(model) | {"remat": remat},
        data={"sequence_length": 512},
        train={"batch_size": 8, "accumulation": 1, **dict(train)},
        **{"mesh": {"fsdp": 4}, **sections},
    )
    return Workload(recipe, VOCABULARY, parse_accelerator("v6e-4"))


def stacked_bytes(jaxpr, length, is_backward=False):
    """Return the most that a scan of this length stacks up: residuals, or in the backward pass gradients."""
    scans = (scan for scan in equations(jaxpr, "scan") if scan.params["length"] == length)
    return max(
        sum(
            out.aval.size * out.aval.dtype.itemsize for out in scan.outvars if out.aval.shape[:1] == (length,)
        )
        for scan in scans
        if scan.params["reverse"] == is_backward
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "remat"),
    [
        *itertools.product(["llama", "experts"], get_args(Remat)),
        # The other policies keep a part of what `dots` does.
        *itertools.product(sorted(CASES.keys() - {"llama", "experts"}), ["none", "dots"]),
    ],
)
@pytest.mark.long_except("llama")
def test_a_policy_keeps_no_more_than_its_estimate_and_not_much_less(case, remat):
    work = small_workload(remat, **CASES[case])
    traced = StepFunctions(work.recipe, VOCABULARY, abstract_mesh("v6e", **work.mesh)).trace_train_step()

    sizes = Activations(work, work.mesh)

    in_a_layer = stacked_bytes(traced.jaxpr.jaxpr, LAYERS) / (LAYERS * work.devices)
    assert 0.99 <= sizes.saved_per_layer(remat) / in_a_layer <= (1.4 if remat == "none" else 1.15)
    gradients = LAYERS * (work.item_bytes * work.weights.sharded + 4 * work.weights.norms)
    assert stacked_bytes(traced.jaxpr.jaxpr, LAYERS, is_backward=True) <= 1.01 * gradients
    if work.mesh["tensor"] == 1:  # The loss's scan has a device's own shapes.
        assert sizes.kept_logits(remat) == pytest.approx(stacked_bytes(traced.jaxpr.jaxpr, 11), rel=0.03)


@pytest.mark.parametrize("case", ["llama", "lora", "dpo", "experts"])
def test_the_state_is_as_large_as_its_estimate(case):
    work = small_workload("full", **CASES[case])
    state = StepFunctions(work.recipe, VOCABULARY, abstract_mesh("v6e", **work.mesh)).abstract_state

    shards = [
        leaf.update(shape=leaf.sharding.shard_shape(leaf.shape), sharding=None)
        for leaf in jax.tree.leaves(state)
    ]

    held = sum(shard.size * shard.dtype.itemsize for shard in shards)
    assert estimate_memory(work).state == pytest.approx(held, rel=0.01)


def llama_with(accelerator, *settings):
    recipe = read_recipe(ROOT / "recipes/llama.yml", settings).resolve(["tpu"]).recipe
    return resolve(Workload(recipe, recipe.model.vocab_size, parse_accelerator(accelerator)))


def test_a_large_vocabulary_does_not_set_the_peak():
    """With the embedding and its gradient whole on each device, this took 12.1 GiB."""
    model = "model={preset: gemma3-27b, vocab_size: 262208, remat: full}"

    work = llama_with("v5e-256", model, "train={batch_size: 512, accumulation: 1}", "mesh.fsdp=256")

    assert estimate_memory(work).total < 12.1 / 2 * GIB


def test_lora_on_32_billion_parameters_fits_four_chips_and_saves_only_its_adapters():
    sizes = "dim: 5120, layers: 64, heads: 40, kv_heads: 8, ffn_dim: 27648, vocab_size: 152064"

    work = llama_with("v6e-4", f"model={{{sizes}}}", "lora={}")

    assert work.parameters > 32e9
    assert estimate_memory(work).total < SAFE_SHARE * work.accelerator.usable_hbm_bytes
    assert checkpoint_bytes(work) == 3 * 4 * 64 * work.lora_per_layer
