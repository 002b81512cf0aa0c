"""What `auto` makes of a recipe's mesh, remat and accumulation."""

from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpus import make_recipe
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.strategies import (
    SAFE_SHARE,
    TILE_ROWS,
    Devices,
    Strategy,
    cheapest,
    choose,
    leaner,
    meshes,
    resolve,
)
from trainer.spec.estimates.workload import StepWork, Workload
from trainer.spec.families import PRESETS
from trainer.spec.recipe.model import Remat
from trainer.spec.recipe.step import Mesh

GIB = 2**30
POLICIES = get_args(Remat)


def recipe_of(preset, rows=1024, length=2048, model=(), train=(), **sections):
    return make_recipe(
        model=PRESETS[preset] | dict(model),
        data={"sequence_length": length},
        train={"batch_size": rows, **dict(train)},
        **sections,
    )


def workload(accelerator, *sizes, slices=1, **sections):
    return Workload(recipe_of(*sizes, **sections), 32_000, parse_accelerator(accelerator), slices)


@settings(max_examples=40)
@given(
    st.sampled_from(list(PRESETS)),
    st.sampled_from(["v3-8", "v5e-16", "v4-64", "v6e-128"]),
    st.sampled_from([1, 2]),
    st.sampled_from(["auto", *POLICIES]),
    st.sampled_from(["auto", 1, 3]),
)
def test_auto_keeps_what_is_given_and_fits_if_anything_does(preset, accelerator, slices, remat, accumulation):
    given = {"model": {"remat": remat}, "train": {"accumulation": accumulation}}
    asked = workload(accelerator, preset, 768, slices=slices, **given)
    budget = SAFE_SHARE * asked.accelerator.usable_hbm_bytes

    work = resolve(asked)

    chosen = Strategy.of(work)
    assert remat in ("auto", chosen.remat)
    assert accumulation in ("auto", chosen.accumulation)
    assert work.recipe.model.dim // work.weight_shards >= TILE_ROWS
    assert (work.parameters, model_flops(work)) == (asked.parameters, model_flops(asked))
    assert Strategy.of(resolve(Workload.from_json(work.to_json()))) == chosen
    plainest = min(estimate_memory(on_mesh).total for on_mesh in meshes(asked))
    assert estimate_memory(work).total <= max(budget, plainest)


def test_room_to_spare_goes_to_less_recomputing():
    on_mesh = meshes(workload("v3-128", "llama-7b", 128, mesh={"fsdp": -1}))

    chosen = [cheapest(on_mesh, tenths * GIB / 10) for tenths in range(10, 250)]

    policies = [work.recipe.model.remat if work else None for work in chosen]
    assert list(dict.fromkeys(policies)) == [None, *reversed(POLICIES)]


def test_accumulation_replaces_recomputing_only_while_its_traffic_is_cheaper():
    """Both have 16 GiB a device, but a v5e does three times a v3 core's arithmetic with slower links."""
    slow, fast = (resolve(workload(name, "llama-7b", mesh={"fsdp": -1})) for name in ("v3-64", "v5e-64"))

    assert slow.recipe.model.remat == "dots"
    assert fast.recipe.model.remat in ("gate", "qkv")
    assert slow.recipe.train.accumulation > fast.recipe.train.accumulation > 1


def test_weights_that_would_fit_whole_are_still_sharded_to_divide_the_update():
    work = workload("v6e-64", "llama-1b", 128)

    assert cheapest(meshes(work.changed({"mesh": Mesh(data=64, fsdp=1)})), 27 * GIB)
    assert resolve(work).mesh["fsdp"] > 1


def test_auto_splits_rows_only_when_it_has_to():
    plenty, few = (resolve(workload("v6e-64", "llama-1b", rows)).mesh for rows in (512, 16))

    assert plenty == {"data": 1, "fsdp": 64, "expert": 1, "context": 1, "tensor": 1}
    assert few["context"] * few["tensor"] >= 4
    with pytest.raises(RequestError, match=r"train\.batch_size \(16\) is not a multiple of 64"):
        resolve(workload("v6e-64", "llama-1b", 16, model={"layer": "mine.py:Layer"}))


@pytest.mark.parametrize("keys", [{"model": {"capacity_factor": 1.25}}, {"train": {"loss": "mine.py:term"}}])
def test_accumulation_that_would_change_results_is_left_to_the_user(keys):
    asked = workload("v6e-16", "moe-8x1b", **keys)

    chosen = Strategy.of(resolve(asked))

    assert chosen.accumulation == 1 < resolve(workload("v6e-16", "moe-8x1b")).recipe.train.accumulation
    assert leaner(chosen._replace(remat="full"), asked.recipe) is None


def test_after_the_last_policy_comes_each_accumulation_that_divides_a_devices_rows():
    recipe = recipe_of("llama-tiny", 24)
    strategy, tried = choose(StepWork(recipe, 259), Devices("cpu", 4))._replace(remat="qkv"), []

    while strategy := leaner(strategy, recipe):
        tried.append(strategy[1:])

    assert tried == [("attention", 1), ("full", 1), ("full", 2), ("full", 3), ("full", 6)]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_off_a_tpu_auto_shards_plainly_and_recomputes_unless_the_activations_are_small(platform):
    def on_four(*sizes, **sections):
        return choose(StepWork(recipe_of(*sizes, **sections), 259), Devices(platform, 4))

    tiny = on_four("moe-tiny", 16, 128)

    assert tiny == ({"data": 1, "fsdp": 1, "expert": 4, "context": 1, "tensor": 1}, "none", 1)
    assert on_four("llama-tiny", 16, 128, model={"layer": "mine.py:Layer"}).remat == "dots"
    assert on_four("llama-1b", 16)[1:] == ("full", 1)
