import json
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import ROOT


def test_a_pod_is_added_listed_shown_and_removed(podctl, refusal, tmp_path):
    (tmp_path / "more").write_text(
        "Host tpu*\n HostName %h.invalid\n User ann\n Port 2200\n ProxyJump gate\n"
    )
    (tmp_path / "config").write_text(f"Include {tmp_path}/more\n")
    podctl(
        "pod",
        "add",
        "lab",
        "--hosts",
        "tpu[0-1],bo@tpu9:22",
        "--ssh-config",
        "config",
        "--storage",
        "gs://b/r/",
    )

    shown = json.loads(podctl("pod", "show", "lab", "--json"))

    assert [(worker["user"], worker["address"], worker["port"]) for worker in shown["workers"]] == [
        ("ann", "tpu0.invalid", 2200),
        ("ann", "tpu1.invalid", 2200),
        ("bo", "tpu9.invalid", 22),
    ]
    assert "ssh://gate" in shown["workers"][0]["proxy_command"]
    assert podctl("pod", "ls").split()[-5:] == ["lab", "hosts", "3", "-", "gs://b/r"]
    assert "already a pod" in refusal("pod", "add", "lab", "--hosts", "x")
    assert "Did you mean 'lab'?" in refusal("pod", "rm", "labs")
    podctl("pod", "rm", "lab")
    assert json.loads(podctl("pod", "ls", "--json")) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["pod", "add", "local", "--hosts", "a"], "kept for local pods"),
        (["pod", "add", "../up", "--hosts", "a"], "cannot be the name"),
        (["pod", "add", "p", "--hosts", "a", "--identity", "gone"], "there is no file"),
        (["pod", "add", "p", "--hosts", "a", "--storage", "ftp://x"], "gs://BUCKET"),
        (["pod", "show", "local:0"], "from 1 to 256"),
        (["launch", "llama"], "No pod was named"),
        (["launch", "--pod", "local", "lama"], "Did you mean 'llama'?"),
        (["launch", "--pod", "local", "llama", "--name", "$(id)"], "cannot be the name"),
        (["status"], "no runs yet"),
        (["pod", "add", "p", "--hosts", "a", "--jump", "-oProxyCommand=x"], "--jump or --user is not valid"),
        (["forward", "--pod", "local", "70000"], "is not a port"),
        (["exec", "--pod", "local", "--zone", "z", "true"], "not a pod in Google Cloud"),
        (["logs", "[bold]\x1b[2J"], "no run named '[bold]\\x1b[2J'"),
    ],
)
def test_a_wrong_request_exits_2_with_its_cause(refusal, arguments, expected):
    assert expected in refusal(*arguments)


def test_the_shell_completes_the_names_of_pods_and_runs(podctl):
    shutil.copytree(ROOT / "tests/formats/run-record-2-pod-2", podctl.home, dirs_exist_ok=True)

    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return podctl(_PODCTL_COMPLETE="complete_bash", **words).split()

    assert complete("podctl exec --pod l") == complete("podctl attach l") == ["local"]
    assert complete("podctl launch --pod t") == complete("podctl attach t") == ["tpu"]
    assert complete("podctl logs o") == complete("podctl resume o") == ["own"]


def test_help_imports_neither_jax_nor_paramiko():
    command = [sys.executable, "-X", "importtime", "-m", "podctl", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}

    assert "launch" in result.stdout
    assert "typer" in imported
    assert not imported & {"jax", "paramiko", "fabric", "asyncssh", "pydantic", "google", "libtmux"}


@pytest.mark.parametrize(
    ("program", "wanted", "unwanted"),
    [
        ("import podctl.cli.app as app; app.build_app('exec')", "podctl.cli.shells", "podctl.cli.launching"),
        ("import podctl.remote.keeper.pool", "paramiko", "pydantic"),
    ],
)
def test_a_command_and_the_keeper_import_only_what_they_need(program, wanted, unwanted):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    assert {wanted, unwanted} & set(subprocess.check_output(command, cwd=ROOT, text=True).split()) == {wanted}
