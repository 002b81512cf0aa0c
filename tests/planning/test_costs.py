import random
from collections import Counter

import numpy as np
import pytest
from jax.experimental import mesh_utils

from tests.support.corpus import make_recipe
from tests.support.flops import product_flops, without_dead_code
from tests.support.meshes import mesh_of
from tests.support.torus import KINDS, Router, groups_along, made_up_tpus
from trainer.device_grid import device_grid
from trainer.planning import hlo
from trainer.planning.partitioner import lower_for_tpu, partition, tpu_mesh
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.estimates.costs import model_flops, performed_flops, roofline
from trainer.spec.estimates.strategies import meshes, resolve
from trainer.spec.estimates.traffic import (
    BETWEEN_SLICES,
    Collective,
    busiest_link_bytes,
    bytes_by_kind,
    estimate_traffic,
    minimum_traffic,
)
from trainer.spec.estimates.workload import Workload
from trainer.spec.package import bundled_recipes
from trainer.spec.parallelism.experts import expert_buffer, multiplied_rows
from trainer.spec.parallelism.remat import KEPT
from trainer.spec.recipe.loader import read_recipe
from trainer.training.step import StepFunctions

MIXTURE = {"experts": 8, "ffn_dim": 512}
# The partitioned step of `moe` on a v6e-256 at commit 21fc49f27, for 512 rows, with fsdp 32 and expert 8.
EARLIER_MOE_TRAFFIC = {
    Collective("all-gather", ("fsdp",)): 3_218_079_744,
    Collective("reduce-scatter", ("fsdp",)): 1_609_039_872,
    Collective("all-gather", ("fsdp", "expert")): 1_807_994_880,
    Collective("reduce-scatter", ("fsdp", "expert")): 200_540_160,
    Collective("all-reduce", ("fsdp", "expert")): 1_808_796_630,
    Collective("all-to-all", ("expert",)): 5_286_543_360,
}


def workload(accelerator="v6e-16", slices=1, *, model=(), train=(), length=512, vocab_size=4096, **sections):
    model = {"dim": 512, "heads": 8, "kv_heads": 4, "ffn_dim": 1024, "remat": "dots", **dict(model)}
    train = {"batch_size": 64, "precision": "bfloat16", **dict(train)}
    recipe = make_recipe(model=model, data={"sequence_length": length}, train=train, **sections)
    return Workload(recipe, vocab_size, parse_accelerator(accelerator), slices)


def traced_step(work):
    mesh = tpu_mesh(work.accelerator.family, work.mesh)
    return StepFunctions(work.recipe, work.vocab_size, mesh).trace_train_step(), mesh


def traced_flops(work, tiles=None):
    return product_flops(without_dead_code(traced_step(work)[0].jaxpr.jaxpr), tiles, work.devices)


def routed_bytes(grid, rings, traffic):
    """Route all the traffic over made-up devices, and return the bytes on the busiest link."""
    router, links = Router(grid, rings), Counter()
    for (kind, axes), sent in traffic.items():
        devices = groups_along(grid, axes).shape[1]
        size = sent if kind == "collective-permute" else sent * devices / (devices - 1)
        links.update({link: size * load for link, load in router.loads(kind, axes).items()})
    return max(links.values())


@pytest.mark.parametrize(
    "settings",
    [
        *({"model": {"remat": remat}} for remat in KEPT),
        {"model": {"remat": "attention", "parallel_block": True}},
        {"model": {"remat": "qkv", "post_norms": True}},
        {"model": {"remat": "full"}, "vocab_size": 50_000},  # These logits are padded, and too large to keep.
        {"model": {"remat": "gate"}, "task": "reward"},
        {"model": {"remat": "dots"}, "task": "dpo"},
    ],
    ids=str,
)
def test_the_flops_that_plan_states_are_those_of_the_traced_step(settings):
    work = workload("v5e-1", **settings | {"model": {"attention": "reference", **settings["model"]}})

    assert traced_flops(work) == pytest.approx(performed_flops(work), 1e-3)


@pytest.mark.parametrize("model", [{}, MIXTURE, {"qk_norm": True, "tied_embeddings": True}], ids=str)
def test_the_parameters_that_plan_states_are_those_of_the_model(model):
    work = workload("v5e-1", model=model)

    assert StepFunctions(work.recipe, work.vocab_size, mesh_of()).parameters == work.parameters


@pytest.mark.parametrize(
    "model",
    [*({"remat": remat} for remat in KEPT), {"remat": "full", "post_norms": True, "shared_experts": 1}],
    ids=str,
)
@pytest.mark.long_except("dots", "qkv")
def test_the_flops_of_a_mixture_are_those_of_the_tiles_that_its_kernels_multiply(model):
    work = workload(
        "v5e-4", model=MIXTURE | model | {"attention": "reference"}, mesh={"fsdp": 2, "expert": 2}
    )
    sizes = work.recipe.model, work.device_tokens, 2
    tiles = multiplied_rows(*sizes) / expert_buffer(*sizes).tile

    assert traced_flops(work, tiles) == pytest.approx(performed_flops(work), 1e-3)


@pytest.mark.parametrize(
    ("length", "window", "block"), [(2048, None, 256), (2048, 600, 256), (4096, None, 512)]
)
def test_the_attention_kernel_counts_each_block_in_which_a_query_sees_a_key(length, window, block):
    work = workload("v5e-1", length=length, model={"sliding_window": window})
    distances = np.subtract.outer(*[np.arange(length, dtype=np.int16)] * 2)
    is_seen = (distances >= 0) & (distances < (window or length))
    active = is_seen.reshape(length // block, block, -1, block).any(axis=(1, 3)).sum()
    rows_of_layers, flops_of_pair = 64 * 2, 2 * 512

    excess = rows_of_layers * flops_of_pair * (7 * active * block**2 - 6 * is_seen.sum())

    assert performed_flops(work) - model_flops(work) == pytest.approx(excess)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": {"data": 2, "fsdp": 2, "context": 2, "tensor": 2}, "model": {"remat": "attention"}},
        {"mesh": {"fsdp": 2, "expert": 4, "tensor": 2}, "model": MIXTURE},
        {"mesh": {"fsdp": 4, "context": 4}, "model": {"remat": "none"}},
        {"mesh": {"fsdp": 4, "tensor": 4}, "model": {"remat": "gate", "post_norms": True, "kv_heads": 1}},
        {"mesh": {"fsdp": 2, "expert": 8}, "model": MIXTURE | {"remat": "qkv", "shared_experts": 1}},
        {"mesh": {"data": 4, "fsdp": 4}, "train": {"accumulation": 2}, "model": {"tied_embeddings": True}},
        {"mesh": {"data": 2, "fsdp": 4, "tensor": 2}, "lora": {"rank": 16}},
        {"mesh": {"fsdp": 8, "tensor": 2}, "task": "dpo"},
    ],
    ids=str,
)
@pytest.mark.long_except("'context': 2")
def test_the_estimated_traffic_is_that_of_the_partitioned_step_and_no_less_than_the_minimum(settings):
    work = workload(**settings)
    traced, mesh = traced_step(work)

    counted = hlo.traffic(partition(lower_for_tpu(traced, mesh), mesh.size), work.mesh)

    estimate, total = estimate_traffic(work), sum(counted.values())
    assert (
        sum(abs(estimate.get(key, 0) - counted.get(key, 0)) for key in {*estimate, *counted}) < 0.03 * total
    )
    assert sum(minimum_traffic(work).values()) <= total


def test_the_minimum_of_fsdp_is_two_gathers_and_one_scatter_of_each_matrix():
    work = workload(mesh={"fsdp": 16}, model={"layers": 1, "kv_heads": 8})
    layer, table = 4 * 512 * 512 + 3 * 512 * 1024, 4096 * 512

    assert bytes_by_kind(work, minimum_traffic(work)) == {
        "all-gather": (2 * layer + 3 * table) * 2 * 15 // 16,
        "reduce-scatter": (layer + 2 * table) * 2 * 15 // 16,
    }


@pytest.mark.parametrize("settings", [{}, {"model": MIXTURE}, {"lora": {"rank": 8}, "task": "dpo"}], ids=str)
def test_no_estimate_is_below_the_minimum_and_no_link_carries_less_than_an_even_share(settings):
    rng = random.Random(0)
    for on_mesh in meshes(workload("v6e-16", **settings)):
        changes = {"model.remat": rng.choice(list(KEPT)), "train.accumulation": rng.choice([1, 2, 4])}
        work = on_mesh.changed(changes)
        traffic = estimate_traffic(work)

        assert 0 < sum(minimum_traffic(work).values()) <= 1.001 * sum(traffic.values()), work.mesh
        assert busiest_link_bytes(work, traffic) >= sum(traffic.values()) / 4


@pytest.mark.parametrize("data", [1, 4])
def test_only_a_devices_shard_of_the_gradients_crosses_between_slices_and_only_once(data):
    alone = workload(mesh={"data": data, "fsdp": -1}, train={"batch_size": 32, "accumulation": 2})
    joined = workload(slices=2, mesh={"data": 2 * data, "fsdp": -1}, train={"accumulation": 2})

    sent = bytes_by_kind(joined, estimate_traffic(joined))

    assert sent.pop(BETWEEN_SLICES) == pytest.approx(2 * joined.parameters / 16, 0.01)
    assert sent == pytest.approx(bytes_by_kind(alone, estimate_traffic(alone)), abs=1)
    seconds = [roofline(work, estimate_traffic(work)) for work in (alone, joined)]
    assert seconds[0] == pytest.approx(seconds[1])


def test_traffic_whose_axes_are_not_known_is_spread_over_all_links():
    work = workload("v6e-256", train={"batch_size": 256}, mesh={"data": 16, "fsdp": 16})
    traffic = {Collective("all-to-all", ()): 4 * 10**11, Collective(BETWEEN_SLICES, ()): 10**12}

    assert roofline(work, traffic)["network"] == pytest.approx(1)  # A v6e sends 400 GB/s over its four links.


@pytest.mark.parametrize(("name", "lengths", "cores"), [("v6e-32", (4, 8), 1), ("v3-32", (4, 4), 2)])
def test_the_busiest_link_of_a_step_is_the_one_that_a_router_finds(name, lengths, cores):
    for work in random.Random(name).sample(meshes(workload(name, model=MIXTURE)), 8):
        devices, traffic = (
            made_up_tpus(KINDS[work.accelerator.family.name], lengths, cores),
            estimate_traffic(work),
        )

        routed = routed_bytes(device_grid(list(work.mesh.values()), devices, 1), (None, None), traffic)

        assert busiest_link_bytes(work, traffic) == pytest.approx(routed), work.mesh


@pytest.mark.parametrize("mesh", ["auto", "{fsdp: 32, expert: 8}"])
def test_moe_on_a_v6e_256_loads_its_busiest_link_half_as_much_as_with_a_line_of_experts(mesh):
    recipe = read_recipe(bundled_recipes()["moe"], ["train.batch_size=512", f"mesh={mesh}"]).resolve().recipe
    work = resolve(Workload(recipe, 49_152, parse_accelerator("v6e-256")))
    devices = made_up_tpus(KINDS["v6e"], (16, 16))
    line = mesh_utils.create_device_mesh([1, 32, 8, 1, 1], devices, allow_split_physical_axes=True)

    earlier = routed_bytes(line, (16, 16), EARLIER_MOE_TRAFFIC)

    assert earlier == pytest.approx(14.14 * 2**30, 1e-3)
    assert busiest_link_bytes(work, estimate_traffic(work)) <= earlier / 2
