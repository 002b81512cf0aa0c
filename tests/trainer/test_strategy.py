"""A run's mesh, remat and accumulation, through a lack of memory and through a resume.

No TPU compiler is here to refuse a program, so these tests refuse in its place.
"""

import json
import shutil
from dataclasses import replace

import jax
import pytest

from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.training import train_here
from trainer.checkpoints.checkpoint import DataPosition, SavedRun
from trainer.data.sources.storage import IN_PLACE
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import FinalError
from trainer.spec.estimates.strategies import Devices, Strategy, choose
from trainer.spec.estimates.workload import StepWork
from trainer.spec.families import PRESETS
from trainer.training.strategy import settle_strategy

NO_HBM = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.50G of 15.48G hbm."
SHORT = ["model.layers=1", "train.steps=4", "optimizer.warmup_steps=1", "checkpoint.every=2"]


@pytest.fixture
def refusals(monkeypatch):
    """Each name in this list refuses the next compile of that program."""

    def compile(lowered, real=jax.stages.Lowered.compile):
        if names and f"module @jit__{names[0]} " in lowered.as_text():
            del names[0]
            raise jax.errors.JaxRuntimeError(NO_HBM)
        return real(lowered)

    names = []
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    monkeypatch.setenv("PODCTL_COMPILE_CACHE", "off")
    return names


def starts(training):
    return [(event["remat"], event["accumulation"]) for event in training.events if event["event"] == "start"]


def warnings(training):
    return [event["message"] for event in training.events if event["event"] == "warning"]


@pytest.mark.slow
def test_a_step_that_does_not_fit_takes_the_next_policy_and_a_resume_keeps_it(recipe, refusals):
    last = recipe.parent / "job/4"
    refusals += ["train", "train"]

    first = train_here(recipe, "job", *SHORT)
    checksums = json.loads((last / "recipe/metadata").read_text())["checksums"]
    shutil.rmtree(last)
    resumed = train_here(recipe, "job", *SHORT)

    assert starts(first) == [("none", 1), ("dots", 1), ("gate", 1)]
    assert "remat dots and accumulation 1, so all workers take remat gate: Ran out" in warnings(first)[1]
    assert (starts(resumed), warnings(resumed)) == ([("gate", 1)], [])
    assert list(resumed.of("step", "loss")) == [3, 4]
    assert json.loads((last / "recipe/metadata").read_text())["checksums"] == checksums


@pytest.mark.slow
@pytest.mark.long
def test_a_branch_keeps_the_policy_and_other_devices_or_a_new_run_choose_afresh(recipe, refusals):
    refusals.append("train")
    train_here(recipe, "job", *SHORT)
    branch = f"checkpoint.branch_from={recipe.parent}/job/2"

    kept = train_here(recipe, "same", *SHORT, branch)
    moved = train_here(recipe, "moved", *SHORT, branch, devices=2)
    anew = train_here(recipe, "anew", *SHORT, f"model.from={recipe.parent}/job")

    assert [starts(run) for run in (kept, moved, anew)] == [[("dots", 1)], [("none", 1)], [("none", 1)]]


@pytest.mark.slow
@pytest.mark.long
def test_an_evaluation_that_does_not_fit_accumulates_since_remat_cannot_help_it(recipe, refusals):
    refusals.append("evaluate")

    training = train_here(recipe, "job", *SHORT, "data.held_out={fraction: 0.1, every: 4}")

    assert starts(training) == [("none", 1), ("none", 2)]
    assert (training.error, list(training.of("held_out", "loss"))) == (None, [4])


@pytest.mark.slow
def test_what_the_user_gave_is_never_changed(recipe, refusals):
    refusals += ["train"] * 2

    training = train_here(recipe, "job", *SHORT, "model.remat=dots", "train.accumulation=2")

    assert isinstance(training.error, FinalError)
    assert "does not fit in a device's memory with remat dots and accumulation 2" in training.error.message
    assert refusals == ["train"]


@pytest.mark.slow
@pytest.mark.long
def test_sampling_that_does_not_fit_names_what_would_help(tmp_path, refusals):
    refusals.append("roll_out")
    (tmp_path / "job.yml").write_text("extends: grpo")

    training = train_here(tmp_path / "job.yml", "job", "model.layers=1")

    assert training.error.message.startswith("Sampling does not fit in a device's memory")
    assert "Lower train.batch_size or rl.group_size" in training.error.hint


def pod(name):
    accelerator = parse_accelerator(name)
    return Devices("tpu", accelerator.devices, accelerator)


def moe(model=(), train=(), **sections):
    return make_recipe(
        model=PRESETS["moe-8x1b"] | dict(model),
        data={"sequence_length": 2048},
        train={"batch_size": 1024, **dict(train)},
        **sections,
    )


def settled(recipe, devices, saved, is_launched=True):
    return settle_strategy(recipe, 32_000, devices, saved, IN_PLACE, is_launched=is_launched)


ODD = Strategy({"data": 2, "fsdp": 16, "expert": 1, "context": 1, "tensor": 2}, "attention", 2)


@pytest.mark.parametrize(
    ("name", "changes", "is_kept"),
    [
        ("v6e-64", {}, True),
        ("v6e-64", {"train": {"steps": 5, "skip_spikes": True}, "model": {"balance_loss": 0}}, True),
        ("v6e-16", {}, False),
        ("v5e-64", {}, False),
        ("v6e-64", {"train": {"batch_size": 64}}, False),
        ("v6e-64", {"train": {"accumulation": 4}}, False),
        ("v6e-64", {"model": {"remat": "full"}}, False),
        ("v6e-64", {"mesh": {"fsdp": -1}}, False),
    ],
    ids=str,
)
def test_a_resume_chooses_again_only_if_the_pod_or_the_step_has_changed(name, changes, is_kept):
    stored = {"devices": pod("v6e-64").name, **ODD._asdict()}
    saved, recipe = SavedRun(1, moe(), DataPosition({}, None, {}), strategy=stored), moe(**changes)

    strategy = settled(recipe, pod(name), saved)

    assert strategy == (ODD if is_kept else choose(StepWork(recipe, 32_000), pod(name)))


def test_a_released_checkpoint_keeps_the_mesh_and_the_defaults_of_its_release():
    """That release stored `full` and 1 for a recipe without those keys, and null for `mesh: auto`."""
    released = moe({"remat": "full"}, {"accumulation": 1})
    saved, devices = SavedRun(1, released, DataPosition({}, None, {})), pod("v6e-256")
    former = Strategy({"data": 1, "fsdp": 32, "expert": 8, "context": 1, "tensor": 1}, "full", 1)
    saved_again = replace(saved, recipe=moe(), strategy={"devices": devices.name, **former._asdict()})

    assert settled(released, devices, saved) == settled(moe(), devices, saved, is_launched=False) == former
    assert settled(moe(), devices, saved_again, is_launched=False) == former
    assert settled(moe(), devices, saved).remat == "dots"  # as after --set model.remat=auto


def test_the_state_of_an_own_optimizer_counts_in_the_choice(tmp_path):
    (tmp_path / "large.py").write_text(
        "import optax\n"
        "def build(settings):\n"
        "    return optax.chain(optax.scale_by_adam(), optax.scale_by_adam())\n"
    )

    def with_factory(factory):
        recipe = make_recipe(
            model=PRESETS["llama-7b"],
            data={"sequence_length": 2048},
            train={"batch_size": 1024},
            optimizer={"factory": factory} if factory else {},
        )
        return settled(recipe, pod("v5e-16"), None)

    assert with_factory(f"{ROOT}/recipes/examples/optimizer.py:adamw") == with_factory(None)
    assert with_factory(f"{tmp_path}/large.py:build") != with_factory(None)
