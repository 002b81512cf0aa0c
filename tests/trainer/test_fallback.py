"""No TPU compiler is here to refuse a kernel, so these tests refuse in its place."""

import json
import os
import subprocess
import sys

import jax
import pytest
from etils import epath
from jax.errors import JaxRuntimeError

from tests.support.checkpoints import save_random_model
from tests.support.cli import ROOT
from tests.support.corpus import make_recipe, model_of
from tests.support.meshes import mesh_of
from tests.support.openssh import free_port
from tests.support.peer import recipe_from
from trainer.data.sources.storage import Storage
from trainer.kernels import fallback
from trainer.kernels.fallback import Fallback
from trainer.kernels.lowering import Lowering
from trainer.models.sampling import Sampling
from trainer.operations.models import generate
from trainer.planning import compiling
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.compile_cache import CompileCache
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.estimates.workload import Workload
from trainer.spec.kernel_sizes import RELEASED, SIZES_VARIABLE
from trainer.training.step import StepFunctions
from trainer.weights.opened import InferenceModel

ALONE = Cluster(Membership())
NEW = "attention=512,backward=fused,matmul=14"
LOSS = ROOT / "recipes/examples/loss.py:focal"
NO_VMEM = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"
NO_HBM = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.50G of 15.48G hbm."
# Only the train step, only as it is compiled, and only on this process.
REFUSING_TRAINER = f"""
import runpy, jax
shortages = [{NO_HBM!r}]
def compile(lowered, real=jax.stages.Lowered.compile):
    text = lowered.as_text(debug_info=True)
    if "attention_backward" in text:
        raise jax.errors.JaxRuntimeError({NO_VMEM!r})
    if "module @jit__train" in text and shortages:
        raise jax.errors.JaxRuntimeError(shortages.pop())
    return real(lowered)
jax.stages.Lowered.compile = compile
runpy.run_module("trainer", run_name="__main__")
"""


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setenv(SIZES_VARIABLE, NEW)
    monkeypatch.setattr(fallback, "_has_fallen_back", False)
    return []


@pytest.fixture
def traced_sizes(monkeypatch):
    """Of every kernel since. Those that are not the released ones are refused."""

    def call(lowering, *arguments, real=Lowering.call, **grid):
        seen.append(str(lowering.sizes))
        if lowering.sizes != RELEASED:
            raise NotImplementedError("Mosaic cannot do that")
        return real(lowering, *arguments, **grid)

    seen = []
    monkeypatch.setattr(Lowering, "call", call)
    return seen


@pytest.mark.slow
@pytest.mark.long
def test_a_step_that_one_worker_cannot_compile_sends_both_back_and_they_train(recipe):
    """It lacks VMEM and then HBM. With a loss of the user's own, the step is traced before it is compiled."""
    settings = ["model.attention=pallas", "model.layers=1", "train.steps=1", f"train.loss={LOSS}"]
    shared = {"PODCTL_COORDINATOR": f"127.0.0.1:{free_port()}", "PODCTL_PROCESS_COUNT": "2"}
    shared |= {"PODCTL_ADDRESS": "127.0.0.1", "PODCTL_COMPILE_CACHE": "off", SIZES_VARIABLE: NEW}
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                *program,
                recipe,
                f"--events=events{index}",
                *(f"--set={each}" for each in settings),
            ],
            cwd=recipe.parent,
            env=os.environ | shared | {"PODCTL_PROCESS_ID": str(index)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index, program in enumerate([["-m", "trainer"], ["-c", REFUSING_TRAINER]])
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in reversed(processes)]
    finally:
        for process in processes:
            process.kill()

    assert [process.returncode for process in processes] == [0, 0], outputs
    assert f"kernel sizes: {RELEASED}\nthe Pallas attention kernel matches" in outputs[1]
    for index in range(2):
        events = [json.loads(line) for line in (recipe.parent / f"events{index}").read_text().splitlines()]
        warning, of_memory = [event["message"] for event in events if event["event"] == "warning"]
        assert f"sizes {NEW}, so all workers went back to the released ones" in warning
        assert "memory space vmem" in warning
        assert "with remat none and accumulation 1, so all workers take remat dots: Ran out" in of_memory
        assert events[-1]["event"] == "finished"


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.long_except("1")
def test_inference_goes_back_too(warnings, traced_sizes, tmp_path, devices):
    save_random_model(tmp_path, model={"experts": 2, "layers": 1})
    recipe = recipe_from(tmp_path, model={"from": str(tmp_path), "grouped_matmul": "pallas"})
    opened = InferenceModel.of(model_of(recipe), Storage(), ALONE, jax.devices()[:devices])

    found = generate(opened, "Once", 0, Sampling(1, 0), warnings.append)

    assert len(found["ids"]) == 1
    assert (traced_sizes[0], set(traced_sizes[1:])) == (NEW, {str(RELEASED)})
    assert ["Mosaic cannot do that" in each["note"] for each in warnings] == [True]


def small_grpo():
    model = {"experts": 2, "layers": 1, "grouped_matmul": "pallas"}
    rl = {"reward_function": "a.py:f", "max_new_tokens": 2, "group_size": 2}
    return make_recipe(task="grpo", model=model, rl=rl, train={"batch_size": 4, "precision": "float32"})


@pytest.mark.long
def test_rollouts_go_back_too(warnings, traced_sizes):
    going_back = Fallback(jax.devices()[0], ALONE, warnings.append)

    StepFunctions(small_grpo(), 259, mesh_of(), fallback=going_back).compile_rollout()

    assert (traced_sizes[0], set(traced_sizes[1:])) == (NEW, {str(RELEASED)})
    assert ["Mosaic cannot do that" in each for each in warnings] == [True]


@pytest.mark.long
def test_a_plan_goes_back_too_and_says_so(warnings, traced_sizes, monkeypatch, capsys):
    """CPUs stand in for the TPU that only its compiler can describe."""
    devices = jax.devices()[:4]
    monkeypatch.setattr(compiling, "abstract_devices", lambda *_: devices)
    monkeypatch.setattr(type(devices[0]), "device_memory_bytes_limit", 2**30, raising=False)

    verdict = compiling.compile_step(Workload(small_grpo(), 259, parse_accelerator("v4-8")))

    assert (verdict["fits"], traced_sizes[0], set(traced_sizes[1:])) == (True, NEW, {str(RELEASED)})
    assert capsys.readouterr().err.count("went back to the released ones") == 1


def test_the_compile_cache_tells_sizes_apart_without_tracing(warnings, traced_sizes, tmp_path, monkeypatch):
    recipe, mesh = make_recipe(model={"attention": "pallas", "layers": 1}), mesh_of()
    monkeypatch.setenv("PODCTL_COMPILE_CACHE", str(tmp_path))

    def hits_with(sizes):
        monkeypatch.setenv(SIZES_VARIABLE, sizes)
        cache = CompileCache(epath.Path(tmp_path), mesh, ALONE, print)
        steps = StepFunctions(
            recipe, 259, mesh, cache, fallback=Fallback(jax.devices()[0], ALONE, warnings.append)
        )
        steps.compile_evaluation()
        cache.finish()
        return cache.hits

    assert (hits_with("released"), hits_with(NEW)) == (0, 1)
    assert (traced_sizes, len(warnings)) == ([str(RELEASED), NEW], 1)


@pytest.mark.parametrize(("error", "attempts"), [(ValueError("any size"), 2), (JaxRuntimeError(NO_HBM), 1)])
def test_a_fault_that_is_not_the_sizes_is_raised_and_they_are_not_blamed(warnings, error, attempts):
    def build():
        calls.append(None)
        raise error

    calls = []
    with pytest.raises(type(error)):
        Fallback(jax.devices()[0], ALONE, warnings.append).attempt("It", build)

    assert (len(calls), warnings) == (attempts, [])
