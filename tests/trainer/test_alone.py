"""`python -m trainer`, as a child process."""

import os
import subprocess
import sys

import pytest

from tests.support.openssh import free_port

pytestmark = pytest.mark.slow


def trainer(recipe, *options, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "trainer", recipe, *options],
        cwd=recipe.parent,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--platform tpu", 1, "JAX finds no TPU device"),
        ("--devices 128", 1, "JAX finds 1 devices, and the pod should have 128"),
        ("--set model.vocab_size=100", 2, "smaller than the tokenizer's 259"),
        ("--set optimizer.learning_rate=1e30", 1, "Training diverged at step"),
        ("--events /dev/full", 1, "The disk is full"),
    ],
)
@pytest.mark.long_except("--platform", "--events")
def test_what_cannot_be_trained_is_refused_and_never_saved(recipe, options, status, expected):
    process = trainer(recipe, *options.split())
    output = process.communicate()[0]

    assert process.returncode == status
    assert expected in output
    assert "Traceback" not in output
    assert not list(recipe.parent.glob("checkpoints/*/[0-9]*"))


@pytest.mark.long
def test_saves_go_by_minutes_and_milestones_outlive_them(recipe):
    # Under a nanosecond: the next step can begin within 60 microseconds of a save.
    rules = "checkpoint={every: null, every_minutes: 1e-12, keep: 2, keep_every: 4}"
    process = trainer(recipe, "--set", rules, "--set", "train.steps=10")
    assert process.wait() == 0, process.communicate()[0]
    assert sorted(os.listdir(recipe.parent / "checkpoints/small")) == ["10", "4", "8", "9", "record"]


def test_processes_that_do_not_share_the_checkpoint_folder_refuse_before_compiling(recipe, tmp_path):
    shared = {"PODCTL_COORDINATOR": f"127.0.0.1:{free_port()}", "PODCTL_PROCESS_COUNT": "2"}
    processes = [
        trainer(
            recipe,
            *("--set", "checkpoint.dir=~/ckpt", "--events", "events"),
            HOME=str(tmp_path / index),
            PODCTL_PROCESS_ID=index,
            PODCTL_ADDRESS="127.0.0.1",
            **shared,
        )
        for index in "01"
    ]
    outputs = [process.communicate()[0] for process in processes]

    assert all(process.returncode for process in processes)
    assert any("is not shared: worker 1 does not see what worker 0 writes" in output for output in outputs)
    assert "compiling" not in (tmp_path / "events").read_text()
