import getpass
import json
import re
import shutil
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.deploy import tuning
from podctl.deploy.environment import TRAINER_PYTHONS, choose_environment
from podctl.deploy.hardware import Hardware
from podctl.deploy.tuning import Tuning, choose_settings, flags_for_plan
from podctl.deploy.xla_flags import default_flags, flag_sets
from podctl.operations.tune import kernel_candidates, tune
from podctl.planning.compiler import Compiler, Site
from podctl.remote.worker.system.machine import find_pythons
from podctl.runs.records.secrets import resolve_variables
from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.json_reference import undocumented
from trainer.spec.accelerators import FAMILIES, Accelerator, parse_accelerator
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.estimates.workload import Workload
from trainer.spec.kernel_sizes import RELEASED, SIZES_VARIABLE, KernelSizes, parse_sizes
from trainer.spec.operations import OperationDied

SAMPLE = ROOT / "tests/formats/tuning-1/state/tunings"
V6E = Hardware("tpu", 8, parse_accelerator("v6e-8"))
ENVIRONMENT = choose_environment("tpu", [{"3.12": "python"}])
DEFAULTS = {"LIBTPU_INIT_ARGS": " ".join(default_flags(V6E))}
PRIVATE = "/home/ada/x.py on tpu-w-1 at 10.1.2.3 with hf_secret"


@pytest.mark.slow
@pytest.mark.long
def test_a_local_pod_is_tuned_past_a_fatal_flag_and_a_launch_uses_that(
    podctl, in_process, recipe, monkeypatch
):
    sizes = [("attention", KernelSizes(256, False, 0)), ("grouped_matmul", replace(RELEASED, matmul_mib=14))]
    monkeypatch.setattr("podctl.operations.tune.kernel_candidates", lambda _: sizes)
    real = flag_sets(Hardware("cpu", 1))
    monkeypatch.setattr(
        "podctl.operations.tune.flag_sets", lambda _: {"retired": ["--xla_no_such_flag=true"], **real}
    )
    podctl.variables |= {"HF_TOKEN": "hf_secret", "XLA_FLAGS": f"--xla_dump_to={podctl.folder}/dump"}

    status, output, notes = in_process("bench", "--tune", "--pod", "local:1", "--json")

    assert status == 0, notes
    found = json.loads(output)
    assert [trial["outcome"] for trial in found["trials"]] == ["passed"] * 3 + ["died", "passed"]
    assert found["trials"][3]["cause"] == "unknown flag"
    assert found["kernel_sizes"] == found["bench"]["kernel_sizes"] == "attention=256,backward=split,matmul=14"
    assert found["versions"].keys() == {"podctl", "python", "jax", "jaxlib"}
    (file,) = podctl.home.glob("tunings/cpu-1/*")
    assert str(file) == found["file"]
    assert not undocumented(found, "bench --tune")
    assert not (podctl.folder / "dump").exists()
    private = {"hf_secret", "127.0.0.1", "local:1", getpass.getuser(), socket.gethostname()}
    assert not private & set(re.findall(r"[\w.:-]+", file.read_text()))
    assert "/" not in file.read_text()

    del podctl.variables["XLA_FLAGS"]
    launched = podctl.attempt(
        "launch", "--pod=local:1", recipe, "--name=a", "--set=train.steps=1", "--set=model.attention=pallas"
    )

    assert launched.code == 0, launched
    assert f"Tuned for cpu-1, by {file}" in "".join([launched.stdout, launched.stderr])
    assert f"kernel sizes: {found['kernel_sizes']}" in podctl("logs", "a")


@pytest.mark.slow
@pytest.mark.long
def test_flags_that_xla_refuses_cost_a_detached_run_one_free_restart_and_its_resume_none(podctl, recipe):
    """XLA on a CPU ends its process over an unknown flag, as libtpu does."""
    flags = ["--xla_cpu_prefer_vector_width=256", "--xla_no_such_flag=true"]
    trial = {"subject": "flags", "name": "old", "setting": " ".join(flags), "outcome": "passed"}
    compiler = tuning.compiler_digest(
        choose_environment("cpu", [find_pythons(TRAINER_PYTHONS)]).python_version
    )
    fields = {"kind": "cpu-2", "made": 0, "compiler": compiler, "versions": {}, "bench": None}
    stale = Tuning(**fields, kernel_sizes=str(RELEASED), flags=flags, trials=[trial])
    stale.save(stale.path)
    podctl.variables.pop("XLA_FLAGS", None)

    podctl(
        "launch", "--pod=local:2", recipe, "--name=a", "--set=train.steps=2", "--max-restarts=1", "--detach"
    )
    first = podctl.wait_until_ended("a")
    resumed = podctl.attempt("resume", "a", "--set=train.steps=3")

    assert "no XLA flags, since" in resumed.stdout + resumed.stderr
    for status, step in ((first, 2), (podctl.status("a"), 3)):
        assert (status["state"], status["step"], status["restarts_left"]) == ("succeeded", step, 1)
        assert status["refused_flags"] == " ".join(flags)
        (restart,) = status["restart_causes"]
        assert re.search("refused podctl's XLA flags.*Unknown flag.*--xla_no_such_flag", restart["cause"])
    assert "without podctl's XLA flags" in first["warnings"][0]


class ScriptedPod:
    """A v6e's two workers, as SSH shows them. Its choices of seconds or faults are by part of a setting."""

    hardware, environment, pod = V6E, ENVIRONMENT, SimpleNamespace(name="ada-pod", is_local=False)

    def __init__(self, script):
        self.script, self.flags = script, []

    def _fate(self, setting):
        return next((fate for part, fate in reversed(self.script.items()) if part in setting), 1.0)

    def _found(self, fate):
        if fate == "dies":
            raise WorkError("worker 1: The trainer's process was killed by SIGABRT.", hint=PRIVATE)
        if fate == "refused":
            return {"refusal": f"Ran out of memory in memory space vmem: {PRIVATE}"}
        seconds, error = (
            (fate, 0.004) if isinstance(fate, float) else (0.01, float("nan") if fate == "nan" else 0)
        )
        step = {"seconds": seconds, "first_gradient_norm": 3.0 if fate == "drifts" else 2.0, "last_loss": 5.0}
        return {"kernel_errors": {"attention": error}, "seconds": seconds, "pod_step": step}

    def run(self, request, variables, receive=None):
        if request.operation == "try_kernels":
            receive({"versions": {"jax": "1"}})
            for kernel, sizes in request.arguments["candidates"]:
                receive({"measurement": [self._found(0.001), self._found(self._fate(f"{kernel} {sizes}"))]})
            return {}
        self.flags.append(variables["LIBTPU_INIT_ARGS"])
        usual = {"device_kind": "TPU v6 lite", "precision": "bfloat16", "collective_bytes_per_second": {}}
        usual |= dict.fromkeys(("matmul_flops", "step_flops", "pod_step_flops"), 1e14)
        usual |= {"kernel_sizes": variables[SIZES_VARIABLE], "kernels_agree": True}
        return {0: usual | self._found(0.001), 1: usual | self._found(self._fate(self.flags[-1]))}


def tuned(script):
    pod = ScriptedPod(script)
    return tune(pod, SimpleNamespace(say=lambda line: None)), pod


def launched(hardware=V6E, environment=ENVIRONMENT, own=(), began=None, refused=None):
    said = []
    sizes, flags = choose_settings(hardware, environment, dict(own), began, refused, said.append)
    return sizes | flags, "\n".join(said)


def test_the_fastest_that_are_right_on_every_worker_are_kept_and_no_workers_words_are(podctl):
    script = {"=auto,backward=split": "dies", "=auto,backward=fused": "nan"}
    script |= {
        "=1024,backward=fused": "refused",
        "=1024,backward=split": 0.5,
        "matmul=48": 0.5,
        "scoped_vmem": 0.9,
        "multiple_steps": 0.89,
    }
    script |= {
        "async_all_reduce": "dies",
        "ag_pipelining": 0.8,
        "scatter_layout": "drifts",
        "sparse_core": "nan",
    }

    (found, _, failure), pod = tuned(script)

    sets = flag_sets(V6E)
    assert (found.kernel_sizes, failure) == ("attention=1024,backward=split,matmul=48", None)
    assert found.flags == default_flags(V6E) + sets["pipelined all-gather"]
    assert " ".join(found.flags) in pod.flags
    faults = [(trial.outcome, trial.cause) for trial in found.trials if trial.outcome != "passed"]
    died, wrong = ("died", "killed"), ("wrong", None)
    assert faults == [died, wrong, ("refused", "VMEM"), died, wrong, wrong]
    assert not re.search(r"ada|tpu-w|10\.1\.2\.3|secret", found.path.read_text())
    assert launched()[0] == {SIZES_VARIABLE: found.kernel_sizes, "LIBTPU_INIT_ARGS": " ".join(found.flags)}


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ({}, ["defaults"]),
        ({"scoped_vmem": 1.01}, ["defaults"]),
        ({"scoped_vmem": 1.05}, ["none"]),
        ({"async_all_gather": 0.9, "scoped_vmem": "dies"}, ["asynchronous all-gather"]),
    ],
)
def test_tuning_starts_from_the_defaults_and_takes_them_apart_only_if_they_fail_or_lose(podctl, script, kept):
    (tuning, _, _), pod = tuned(script)

    trials = [trial for trial in tuning.trials if trial.subject == "flags"]
    assert pod.flags[:2] == ["", DEFAULTS["LIBTPU_INIT_ARGS"]]
    assert [trial.name for trial in trials if trial.is_kept] == kept
    assert ("more scoped VMEM" in [trial.name for trial in trials]) == (kept != ["defaults"])
    assert launched()[0].get("LIBTPU_INIT_ARGS", "").split() == flags_for_plan(V6E) == tuning.flags


def test_with_no_tuning_a_launch_and_a_plan_take_the_defaults_unless_the_user_has_flags(podctl, monkeypatch):
    defaults = DEFAULTS["LIBTPU_INIT_ARGS"]

    assert launched() == (
        DEFAULTS,
        "Using the 4 XLA flags that a v6e-8 has by default. For none: --env LIBTPU_INIT_ARGS=",
    )
    assert launched(own={"LIBTPU_INIT_ARGS": ""}) == ({}, "Using your own LIBTPU_INIT_ARGS.")
    assert launched(refused="--xla_of_another_pod=true")[0] == DEFAULTS
    assert launched(refused=defaults)[0] == {}
    assert launched(Hardware("cpu", 2)) == launched(Hardware("tpu", 8, parse_accelerator("v3-8"))) == ({}, "")
    assert flags_for_plan(V6E) == defaults.split()
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "")
    assert flags_for_plan(V6E) == []
    assert resolve_variables([], {})[0] == {"LIBTPU_INIT_ARGS": ""}


@pytest.mark.parametrize("users", [None, "--xla_of_the_user=true"])
def test_a_plan_compiles_with_the_flags_of_a_launch_and_drops_only_podctls(podctl, monkeypatch, users):
    tried, said = [], []

    def die_as_libtpu_does(site, operation, *_):
        tried.append(operation.arguments["libtpu_flags"])
        raise OperationDied(1)

    monkeypatch.setattr(Site, "run", die_as_libtpu_does)
    if users:
        monkeypatch.setenv("LIBTPU_INIT_ARGS", users)
    progress = SimpleNamespace(say=said.append)
    compiler = Compiler(None, 60, None, True, progress, has_libtpu=True, may_install=True)

    with pytest.raises(OperationDied):
        compiler.compile(Workload(make_recipe(train={"batch_size": 8}), 259, V6E.accelerator))

    assert tried == ([users] if users else [DEFAULTS["LIBTPU_INIT_ARGS"], ""])
    assert any("without podctl's XLA flags" in line for line in said) == (users is None)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_v5e_fuses_collectives_by_default_and_only_slices_get_flags_for_slices(family):
    """libtpu 0.0.53 refuses to start with that fusion on a v5p or a v6e."""
    one_slice = Hardware("tpu", 8, Accelerator(FAMILIES[family], 4))
    flags, on_two_slices = default_flags(one_slice), default_flags(replace(one_slice, slices=2))

    assert ("--xla_enable_async_all_gather=true" in flags) == (family not in ("v2", "v3"))
    assert ("--xla_tpu_enable_async_collective_fusion=true" in flags) == (family == "v5e")
    between_slices = {flag for flag in on_two_slices if "data_parallel" in flag}
    assert (set(flags), bool(between_slices)) == (
        set(on_two_slices) - between_slices,
        family in ("v5e", "v5p"),
    )


def test_a_pod_that_fails_gets_its_report_and_changes_no_launch(podctl):
    (found, _, failure), _ = tuned({"grouped_matmul": "nan"})

    assert "No size of the Pallas grouped matmul kernel passed" in failure.message
    assert len(Tuning.load(found.path).trials) == 10
    assert not any(trial.is_kept for trial in found.trials)
    assert launched()[0] == DEFAULTS


def test_a_tuning_is_only_for_later_runs_on_its_kind_of_pod_and_compiler_and_yields_to_the_user(podctl):
    first = tuned({"ag_pipelining": 0.5})[0].tuning
    later = first.model_copy(update={"made": first.made + 100, "kernel_sizes": str(RELEASED), "flags": []})
    flags = {"LIBTPU_INIT_ARGS": " ".join(first.flags)}

    for other in (replace(V6E, slices=2), Hardware("tpu", 4, parse_accelerator("v6e-4"))):
        assert launched(other)[0] == DEFAULTS
    assert launched(own={"LIBTPU_INIT_ARGS": ""})[0] == {SIZES_VARIABLE: first.kernel_sizes}
    assert launched(own={SIZES_VARIABLE: "default"})[0] == flags
    for (variables, said), reason in (
        (launched(environment=replace(ENVIRONMENT, python_version="3.11")), "another JAX or libtpu"),
        (launched(began=first.made - 1), "after this run began"),
    ):
        assert (variables, reason in said) == (DEFAULTS, True)
    later.save(later.path)
    assert launched()[0] == {SIZES_VARIABLE: str(RELEASED)}
    assert launched(began=time.time())[0] == {SIZES_VARIABLE: first.kernel_sizes, **flags}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "kernel sizes attention=256,backward=fused,matmul=14; 1 XLA flag"),
        ({"flags": ["--xla_untried=true"]}, "is damaged"),
        ({"kernel_sizes": "attention=7"}, "is damaged"),
        ({"version": 2}, "newer podctl"),
    ],
)
def test_version_1_is_read_and_a_file_that_is_not_sound_only_warns(podctl, monkeypatch, change, expected):
    (file,) = shutil.copytree(SAMPLE, podctl.home / "tunings").glob("*/*")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    monkeypatch.setattr(tuning, "compiler_digest", lambda _: "e903c0f6f235")  # of the lock at that time

    variables, said = launched(Hardware("cpu", 2))

    assert expected in said
    assert variables.get("XLA_FLAGS") == (None if change else "--xla_cpu_prefer_vector_width=512")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_generation_has_flags_that_a_file_may_hold_and_tries_its_own_default(family):
    hardware = Hardware("tpu", 8, Accelerator(FAMILIES[family], 4), slices=2)
    sets, default = flag_sets(hardware), parse_sizes("default", FAMILIES[family])

    assert len(sets) > 3
    assert all(tuning._FLAG.fullmatch(flag) for flags in sets.values() for flag in flags)
    assert {
        ("attention", replace(default, matmul_mib=0)),
        ("grouped_matmul", replace(RELEASED, matmul_mib=default.matmul_mib)),
    } <= set(kernel_candidates(hardware))


@given(st.sampled_from([None, 128, 2048]), st.booleans(), st.integers(0, 999), st.text("a=,1 \n", min_size=1))
def test_sizes_are_read_back_as_written_and_nothing_else_is(block, fuses, mib, junk):
    sizes = KernelSizes(block, fuses, mib)

    assert parse_sizes(str(sizes), None) == sizes
    with pytest.raises(RequestError, match=SIZES_VARIABLE):
        parse_sizes(junk + str(sizes), None)
