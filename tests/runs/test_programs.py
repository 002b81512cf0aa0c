"""`launch -- CMD`."""

import subprocess
import sys

import pytest

from tests.support.cli import processes_under, write
from tests.support.json_reference import undocumented
from tests.support.stand_in import assert_only_servers_run

SAVER = """
import json, os, signal, sys, time
def save(*_):
    time.sleep(0.5)
    open("saved", "w").write("7")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
if os.path.exists("saved"):
    sys.exit(print("from", open("saved").read(), os.environ["RATE"], len(os.environ["MY_TOKEN"])))
with open(os.environ["PODCTL_EVENTS"], "a") as file:
    file.write('not JSON\\n{"event": "step", "step": "x"}\\n{"event": "step", "step": 7, "loss": NaN}\\n')
time.sleep(600)
"""
SHOW = "import os, sys, pathspec; print(os.path.basename(os.path.dirname(sys.prefix)), pathspec.__name__)"


def test_the_program_runs_in_its_code_with_its_place_in_the_environment(podctl, lab, tmp_path):
    script = (
        'echo "$1|$GREETING|$PODCTL_PROCESS_ID/$PODCTL_PROCESS_COUNT|$(cat made)|$(ls)"\n'
        '[ "$JAX_COORDINATOR_ADDRESS" = "$PODCTL_COORDINATOR" ]\n'
    )
    write(tmp_path / "code", {"go.sh": f"#!/bin/sh\n{script}", ".gitignore": "big", "big": "x"})
    (tmp_path / "code/go.sh").chmod(0o755)
    options = ["--code", "code", "--env", "GREETING=a $b", "--setup", "echo set up $PODCTL_WORKER > made"]

    said = podctl("launch", *options, "--", "./go.sh", "it's --detach")

    assert "sent 2 of 2 files" in said
    assert [line for line in podctl("logs").splitlines() if "|" in line] == [
        f"[{n}] it's --detach|a $b|{n}/2|set up {n}|go.sh" for n in range(2)
    ]
    assert "[1] made" in said
    assert "Left out by .gitignore: big. " in said
    assert "sent 0 of 2 files" in podctl("launch", "--name", "again", *options, "--", "./go.sh")


def test_stop_lets_a_shells_child_save_and_resume_finds_that_and_stores_no_secret(
    podctl, refusal, lab, tmp_path
):
    write(tmp_path / "code", {"saver.py": SAVER})
    options = [
        "--name",
        "job",
        "--code",
        "code",
        "--detach",
        "--env",
        "RATE=3e-4",
        "--env",
        "MY_TOKEN=hunter2",
    ]
    podctl("launch", *options, "--", "python3 saver.py && echo over")
    status = podctl.wait_for_status("job", lambda status: all(worker["step"] for worker in status["workers"]))
    assert (status["state"], status["step"], status["loss"]) == ("running", 7, None)
    assert not any("hunter2" in line for line in podctl.command_lines())

    assert "job stopped at step 7." in podctl("stop", "job")

    assert podctl.metrics("job") == [{"step": 7, "loss": None, "tokens_per_second": None}]
    assert "takes MY_TOKEN from your environment" in refusal("resume", "job")
    assert "[1] from 7 3e-4 7\n[1] over\n" in podctl("resume", "job", MY_TOKEN="hunter2") + podctl(
        "logs", "--workers", "1"
    )
    assert (
        subprocess.run(["grep", "-r", "hunter2", podctl.home / "runs", *(s.home for s in lab)]).returncode
        == 1
    )


def test_one_workers_failure_ends_the_others_and_a_failed_set_up_starts_nothing(podctl, lab):
    said = podctl.fails(1, "launch", "--", "[ $PODCTL_WORKER = 0 ] && sleep 600; echo broken; exit 2")
    assert "failed on worker 1: exited with status 2. Its log ends:\nbroken" in said
    assert "No such file or directory: 'gone'" in podctl.fails(1, "launch", "--name", "b", "--", "gone", "x")

    said = podctl.fails(1, "launch", "--name", "c", "--setup", "echo no disk; exit 1", "--", "touch started")

    assert "the set-up command failed:\nno disk" in said
    listed = podctl.json("runs", "--json")
    assert (len(listed), undocumented(listed[0], "status", "runs")) == (2, set())
    assert_only_servers_run(podctl)
    assert not any((server.home / "started").exists() for server in lab)


@pytest.mark.slow
def test_its_packages_come_from_its_requirements_or_its_pyproject(podctl, hosts, cache, tmp_path):
    hosts.add_pod("lab", [hosts.server(sys.executable, PODCTL_CACHE=cache)])
    write(tmp_path / "plain", {"requirements.txt": "\ufeff# ours\r-r more.txt\r\n", "more.txt": "pathspec\n"})
    project = (
        '[project]\nname = "mine"\nversion = "1"\ndependencies = ["pathspec"]\n'
        'scripts = {mine = "mine:main"}\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    )
    write(tmp_path / "package", {"pyproject.toml": project, "src/mine/__init__.py": f"def main(): {SHOW}"})
    launch = ["launch", "--pod", "lab"]
    expected = "[0] environments pathspec"

    setup = ["--setup", "pip install pluggy"]
    assert expected in podctl(
        *launch, "--code", "plain", *setup, "--", "python", "-c", f"import pluggy; {SHOW}"
    )
    assert expected in podctl(
        *launch, "--name", "b", "--requirements", "plain/requirements.txt", "--", "python", "-c", SHOW
    )
    assert expected in podctl(*launch, "--name", "c", "--code", "package", "--", "mine")

    write(tmp_path / "plain", {"more.txt": "no-such-package\n"})
    assert "cannot install requirements.txt" in podctl.fails(
        1, *launch, "--name", "d", "--code", "plain", "--", "true"
    )


def test_wrong_requests_are_refused_before_any_worker_is_touched(refusal, tmp_path):
    write(tmp_path, {"bad/pyproject.toml": "[project\n", "huge/data": ""})
    with (tmp_path / "huge/data").open("wb") as file:
        file.truncate(300 << 20)
    for arguments, expected in [
        ([], "Name a recipe, or a command"),
        (["--"], "no command after --"),
        (["llama", "--", "ls"], "is read as a recipe"),
        (["--set", "a=1", "--", "ls"], "this run has none"),
        (["--env", "1=secret", "--", "ls"], "--env takes NAME=VALUE"),
        (["--code", "bad", "--", "ls"], "pyproject.toml is not valid TOML"),
        (["--code", "huge", "--", "ls"], "passes the limit of 256 MiB"),
        (["--name", "$(id)", "--", "llama"], "cannot be the name of a run"),
        (["--set", "lains=1", "--", "llama"], "lains"),  # still a recipe
    ]:
        assert expected in refusal("launch", "--pod", "local", *arguments)
    assert processes_under(tmp_path) == []
