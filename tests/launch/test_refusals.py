"""Each mistake ends the launch before anything is installed or started. `benchmarks/` times them."""

import signal
import socket
import sys

import pytest

from tests.support.cli import provisioned, write
from tests.support.corpus import ALIAS_BOMB, SMALL_RECIPE
from tests.support.openssh import ONE_V5E_CHIP, free_port


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(podctl):
    yield
    podctl.assert_nothing_runs()
    assert list(podctl.home.glob("runs/*")) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SMALL_RECIPE.replace("lanes", "lains"), ["small.yml:4", "data.lains", "Did you mean 'lanes'?"]),
        (SMALL_RECIPE.replace("float32}", "float32"), ["small.yml:9", "invalid YAML", "starts on line 8"]),
        (ALIAS_BOMB, ["small.yml:5", "aliases"]),
        (
            SMALL_RECIPE.replace("steps: 20", "accumulation: 8"),
            ["not a multiple of 16", "train.batch_size=16"],
        ),
        (
            SMALL_RECIPE.replace("corpus.jsonl", "corpos.jsonl"),
            ["small.yml:7", "no file matches", "corpos.jsonl"],
        ),
        (SMALL_RECIPE.replace("corpus.jsonl", "small.yml"), ["small.yml:7", "how to read this file"]),
        (SMALL_RECIPE + "tokenizer: words.json", ["small.yml:11", "words.json"]),
        (
            SMALL_RECIPE.replace("every: 1000", "dir: ~/ckpt"),
            ["~/ckpt is not shared", "worker 1", "--storage"],
        ),
    ],
    ids=["key", "yaml", "bomb", "batch", "data", "format", "tokenizer", "unshared"],
)
def test_a_wrong_recipe(refusal, recipe, text, expected):
    recipe.write_text(text)
    error = refusal("launch", "--pod", "local", recipe)
    assert all(part in error for part in expected), error


def test_a_name_whose_checkpoints_exist(refusal, recipe, tmp_path):
    (tmp_path / "store" / "old" / "100").mkdir(parents=True)
    error = refusal("launch", "--pod", "local", recipe, "--name", "old", "--storage", "store")
    assert "already holds the checkpoints" in error


def test_an_unreachable_worker(podctl, hosts, recipe):
    port = free_port()
    hosts.add_pod("lab", [hosts.server(sys.executable), f"me@127.0.0.1:{port}"])
    error = podctl.fails(1, "launch", "--pod", "lab", recipe)
    assert f"worker 1 (me@127.0.0.1:{port}): cannot connect: Connection refused" in error


def test_a_host_list_with_no_storage(podctl, hosts, recipe):
    hosts.add_pod("lab", [hosts.server(sys.executable) for _ in range(2)])
    assert "--storage gs://" in podctl.fails(2, "launch", recipe, PODCTL_POD="lab")


def test_a_tpu_pod_without_tpus(podctl, hosts, recipe):
    hosts.add_pod("lab", [hosts.server(sys.executable)], "--accelerator", "v3-8")
    assert "should have TPUs, but there is none on worker 0" in podctl.fails(
        1, "launch", "--pod", "lab", recipe
    )


def test_a_model_that_cannot_fit_the_tpus_is_refused_before_anything_is_installed(refusal, hosts, tmp_path):
    root = write(tmp_path / "root", ONE_V5E_CHIP)
    hosts.add_pod("lab", [hosts.server(sys.executable, PODCTL_SYSTEM_ROOT=root)])

    error = refusal("launch", "--pod", "lab", "llama")

    assert "does not fit a v5e-1" in error
    assert "podctl plan RECIPE --accelerator v5e-1" in error


def test_a_worker_that_reaches_no_package_index(podctl, hosts, recipe):
    hosts.add_pod("lab", [hosts.server(sys.executable)])
    port = free_port()

    error = podctl.fails(
        1, "launch", "--pod", "lab", recipe, UV_DEFAULT_INDEX=f"http://me:secret@127.0.0.1:{port}"
    )

    assert f"cannot reach the package index http://127.0.0.1:{port}" in error
    assert "secret" not in error


def test_a_worker_that_can_fetch_no_python(podctl, hosts, recipe):
    hosts.add_pod("lab", [hosts.server(provisioned("pythons/3.8"), UV_HTTP_RETRIES=0)])

    error = podctl.fails(
        1, "launch", "--pod", "lab", recipe, UV_PYTHON_INSTALL_MIRROR=f"http://127.0.0.1:{free_port()}"
    )

    assert "cannot get Python 3.12" in error
    assert "UV_PYTHON_INSTALL_MIRROR" in error


def test_ctrl_c_during_a_stalled_install_ends_it(podctl, hosts, recipe):
    hosts.add_pod("lab", [hosts.server(provisioned("pythons/3.8"))])
    with socket.create_server(("127.0.0.1", 0)) as mirror:
        mirror.settimeout(60)
        url = f"http://127.0.0.1:{mirror.getsockname()[1]}"
        launch = podctl.spawn("launch", "--pod", "lab", recipe, UV_PYTHON_INSTALL_MIRROR=url)
        with mirror.accept()[0]:
            launch.send_signal(signal.SIGINT)
            (notice,) = launch.communicate()[1].strip().splitlines()
            assert (notice.partition(".")[0], launch.returncode) == ("Interrupted", 130)
            podctl.assert_nothing_runs()
