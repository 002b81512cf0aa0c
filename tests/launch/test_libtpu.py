"""libtpu is not in the lock. TPU workers and `plan` must still get it, at exactly its pin.

Every index here is on loopback, and none holds the real package.
"""

import email
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from podctl import shipped
from podctl.deploy.environment import TRAINER_PYTHONS, choose_environment, locked_uv
from podctl.remote.worker.agent import installing
from tests.support.cli import ROOT, provisioned, write
from tests.support.index import PackageIndex
from tests.support.openssh import ONE_V5E_CHIP
from tests.support.wheels import wheel_of

FALLING_BACK = "The TPU compiler is not available, so JAX alone partitions the step: "


def applying(requirements, name, python):
    """The one requirement for `name` on a TPU VM with this Python."""
    machine = {"sys_platform": "linux", "platform_machine": "x86_64", "extra": "tpu"}
    machine |= {"python_version": python, "python_full_version": f"{python}.0"}
    parsed = (Requirement(line) for line in requirements if re.match(rf"{name}[ =<>~]", line))
    (found,) = (each for each in parsed if not each.marker or each.marker.evaluate(machine))
    return found


def version_in(text, name, python):
    (exactly,) = applying(text.replace(" \\", "").splitlines(), name, python).specifier
    assert exactly.operator == "=="
    return exactly.version


def pinned(python):
    return version_in(shipped.LIBTPU_PINS.read_text(), "libtpu", python)


def wheel_name(version):
    return f"libtpu-{version}-py3-none-manylinux_2_31_x86_64.whl"


@pytest.fixture
def own_index(podctl, tmp_path):
    """Has an empty wheel of each pinned version, and of a later one that would suit its JAX too."""
    with PackageIndex() as index:
        for version in {pinned(python) + later for python in TRAINER_PYTHONS for later in ("", ".1")}:
            write(tmp_path / "wheels", {wheel_name(version): wheel_of("libtpu", version)})
            index.add(tmp_path / "wheels" / wheel_name(version))
        podctl.variables |= index.variables
        yield index


def downloads(index):
    return {path.removeprefix("/files/") for path in index.requests if path.startswith("/files/libtpu")}


def refuse(index, prefix):
    index.fault = lambda request: (403, {}, b"") if request.path.startswith(prefix) else None


@pytest.mark.parametrize("python", TRAINER_PYTHONS)
def test_each_pin_suits_the_jax_that_the_lock_gives_that_python(python):
    export = [Path(sys.executable).with_name("uv"), "export", "--frozen", "--offline", "--extra=tpu"]
    locked = subprocess.check_output([*export, "--python", sys.executable], cwd=ROOT, text=True)
    jax = version_in(locked, "jax", python)
    with zipfile.ZipFile(provisioned(f"wheels/jax-{jax}-py3-none-any.whl")) as wheel:
        needs = email.message_from_bytes(wheel.read(f"jax-{jax}.dist-info/METADATA")).get_all("Requires-Dist")

    assert pinned(python) in applying(needs, "libtpu", python).specifier
    assert "libtpu" not in {package["name"] for package in tomllib.loads(shipped.LOCK.read_text())["package"]}


def test_a_new_pin_is_a_new_environment_on_tpus_alone(monkeypatch, tmp_path):
    def names():
        return [choose_environment(platform, [{}]).name for platform in ("tpu", "cpu")]

    tpu, cpu = names()
    monkeypatch.setattr(shipped, "LIBTPU_PINS", write(tmp_path, {"pins": "libtpu==1"}) / "pins")

    assert [name in (tpu, cpu) for name in names()] == [False, True]


@pytest.mark.parametrize("python", [sys.executable, provisioned("pythons/3.12")], ids=["own", "3.12"])
def test_a_tpu_worker_asks_for_exactly_the_pin_and_checks_its_hash(podctl, hosts, own_index, recipe, python):
    root = write(podctl.folder / "root", ONE_V5E_CHIP)
    hosts.add_pod("lab", [hosts.server(Path(python).resolve(), PODCTL_SYSTEM_ROOT=root)])
    version = subprocess.check_output(
        [python, "-c", "import sys; print('%d.%d' % sys.version_info[:2], end='')"]
    )

    error = podctl.fails(1, "launch", "--pod", "lab", recipe)

    assert downloads(own_index) == {wheel_name(pinned(version.decode()))}
    assert re.search("worker 0 .*: cannot install libtpu: a download does not match its pinned hash", error)


def test_plan_asks_for_exactly_the_pin_and_checks_its_hash(podctl, own_index, cache):
    result = podctl.attempt("plan", "llama")

    (environment,) = (path for path in cache.glob("environments/tpu-*") if path.is_dir())
    assert downloads(own_index) == {wheel_name(pinned(environment.name.split("-")[1]))}
    assert f"{FALLING_BACK}cannot install libtpu: a download does not match its pinned hash." in result.stderr


@pytest.mark.slow
def test_a_wheel_with_the_pinned_hash_is_installed_beside_jax(own_index, cache, tmp_path, monkeypatch):
    """The cache lies inside the project, where uv would find the setting that excludes libtpu."""
    project, version = tmp_path / "project", pinned("{}.{}".format(*sys.version_info))
    digest = hashlib.sha256(wheel_of("libtpu", version)).hexdigest()
    write(project, {"libtpu.txt": f"libtpu=={version} --hash=sha256:{digest}"})
    for name in ("pyproject.toml", "uv.lock"):
        shutil.copy(ROOT / name, project)
    places = {"PODCTL_CACHE": project / "cache", "UV_CACHE_DIR": cache / "downloads"}
    for name, value in (own_index.variables | places).items():
        monkeypatch.setenv(name, str(value))

    python = installing.build_environment("tpu", str(project), "tpu", sys.executable, locked_uv(), print, [])

    program = "from importlib.metadata import version; version('jax'); print(version('libtpu'), end='')"
    assert subprocess.check_output([python, "-c", program], text=True) == version


@pytest.mark.parametrize("refused", ["/simple/libtpu", "/files/libtpu"])
def test_plan_says_in_one_line_that_the_index_refuses_the_compiler_and_partitions(podctl, own_index, refused):
    refuse(own_index, refused)

    result = podctl.attempt("plan", "llama")

    progress, _, told = result.stderr.partition(FALLING_BACK)
    assert told.startswith("cannot install libtpu: the package index answered 403 Forbidden.\n")
    assert not re.search("error|cause|hint", progress)
    assert (result.code, "traffic is from the partitioned step" in result.stdout) == (0, True)
    assert not any("jax" in path for path in own_index.requests)


def test_an_index_that_refuses_everything_is_named_with_its_answer(podctl, own_index):
    refuse(own_index, "/")

    result = podctl.attempt("plan", "llama", PODCTL_HOME=str(podctl.folder / "new"))

    cause = f"cannot fetch uv: the package index {own_index.url}/simple answered 403 Forbidden.\n"
    assert (result.code, FALLING_BACK + cause in result.stderr) == (0, True), str(result)


@pytest.mark.long
@pytest.mark.parametrize("question", ["--fit", "--largest", "--accelerator=v3-8"])
def test_every_question_gets_the_partitioned_answer_and_exit_status(podctl, own_index, question):
    refuse(own_index, "/simple/libtpu")
    command = ("plan", "llama", "--set", "model.vocab_size=32000", "--json", question)

    result, asked = podctl.attempt(*command), podctl.attempt(*command, "--no-compiler")

    cached = result.stdout.replace('"cached": false', '"cached": true')
    assert (result.code, cached) == (asked.code, asked.stdout)
    assert json.loads(result.stdout)["method"] == "partitioned"
    assert result.stderr.count(FALLING_BACK) == 1


def test_plan_on_a_pod_names_the_worker_whose_index_refuses(podctl, hosts, own_index):
    refuse(own_index, "/simple/libtpu")
    hosts.add_pod("lab", [hosts.server(sys.executable)])

    result = podctl.attempt("plan", "llama", "--pod", "lab", "--json")

    assert re.search(f"{FALLING_BACK}worker 0 .*: the package index answered 403 Forbidden.\n", result.stderr)
    assert (result.code, json.loads(result.stdout)["method"]) == (0, "partitioned")
    assert (
        "partitioned on this machine: JAX and the trainer's other libraries are not on worker 0"
        in result.stderr
    )


def test_a_run_without_the_compilers_tests_ends_by_counting_them(tmp_path):
    def collect(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/planning", *options]
        command.append(f"--basetemp={tmp_path}")  # or it would clear away earlier runs' folders
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()

    count = sum("::" in line for line in collect("--tpu-compiler", "--collect-only"))

    assert count >= 10
    assert collect("-n", "1", "-k", "nothing_at_all")[-1].startswith(
        f"{count} tests were not run: they need libtpu"
    )
