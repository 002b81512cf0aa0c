"""`python -m trainer`, as a child process."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import on_a_small_disk
from tests.support.openssh import free_port
from tests.support.training import Training, train_here
from trainer.spec.events import read_events

pytestmark = pytest.mark.slow


def trainer(recipe, *options, program=("-m", "trainer"), **variables):
    return subprocess.Popen(
        [sys.executable, *program, recipe, *options],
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
        ("--devices 128", 1, "JAX finds 1 device, and the pod should have 128"),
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


@pytest.mark.long
def test_the_hint_at_a_full_disk_works(recipe, tmp_path):
    """A checkpoint takes about 2 MiB of the 8."""
    keys = "model={dim: 64, layers: 3, ffn_dim: 192}", f"checkpoint.dir={tmp_path}/small/state"
    options = [f"--set={key}" for key in (*keys, "train.steps=6", "checkpoint.every=1")]
    with on_a_small_disk(tmp_path / "small") as (_, enter):

        def train(*more):
            command = [*enter, f"--wd={recipe.parent}", sys.executable, "-m", "trainer", recipe, *options]
            return subprocess.run([*command, *more], capture_output=True, text=True)

        full = train("--set=checkpoint.keep=9")
        assert "small is full" in full.stderr
        resumed = train("--resume", "--set", re.search(r"--set (checkpoint.keep=\d)", full.stderr)[1])

    assert resumed.returncode == 0, resumed.stderr
    assert "step 6: saved" in resumed.stdout


SIGNALLED_IN_A_SLOW_STEP = """
import os, runpy, signal
from trainer.training import stepper
stepper._SLOW_STEP_SECONDS, read = 0, stepper.Stepper.read
def read_with_a_signal(self):
    if (self.dispatched, os.environ["PODCTL_PROCESS_ID"]) == (3, "1"):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGHUP)
    return read(self)
stepper.Stepper.read = read_with_a_signal
runpy.run_module("trainer", run_name="__main__")
"""


@pytest.mark.long
def test_a_signal_to_one_of_two_processes_saves_the_step_in_flight_and_compiles_nothing(recipe):
    shared = {"PODCTL_COORDINATOR": f"127.0.0.1:{free_port()}", "PODCTL_PROCESS_COUNT": "2"}
    shared |= {"PODCTL_ADDRESS": "127.0.0.1", "JAX_LOG_COMPILES": "1"}
    logs = [recipe.with_name(f"{index}.log") for index in "01"]
    processes = []
    for log in logs:
        with log.open("w") as output:
            command = [sys.executable, "-c", SIGNALLED_IN_A_SLOW_STEP, recipe, "--set", "mesh={data: 2}"]
            variables = os.environ | shared | {"PODCTL_PROCESS_ID": log.stem}
            processes.append(
                subprocess.Popen(command, cwd=log.parent, env=variables, stdout=output, stderr=output)
            )

    assert [process.wait() for process in processes] == [75, 75], logs[0].read_text()
    for log in logs:
        before, _, after = log.read_text().partition("step 1/20")
        assert ("Compiling" in before, "Compiling" in after) == (True, False), after
        assert "step 3: saved" in after


# On a TPU, the chips' places decide JAX's numbers for the processes. On CPUs they follow `node_id`.
NUMBERED_IN_REVERSE = """
import os, runpy, jax
from jax._src.lib import xla_client
make_client = xla_client.make_cpu_client
def make_in_reverse(*, node_id, **options):
    return make_client(node_id=1 - node_id, **options)
xla_client.make_cpu_client = make_in_reverse
leave = jax.distributed.shutdown
jax.distributed.shutdown = lambda: (print("JAX's process", jax.process_index()), leave())
runpy.run_module("trainer", run_name="__main__")
"""


@pytest.mark.long
def test_training_saving_and_resuming_are_right_when_jax_numbers_the_processes_otherwise(recipe):
    settings, events = ["train.steps=4", "checkpoint.every=2"], recipe.with_name("0.events")

    def losses_in_reverse(*options):
        shared = {"PODCTL_COORDINATOR": f"127.0.0.1:{free_port()}", "PODCTL_PROCESS_COUNT": "2"}
        shared |= {"PODCTL_ADDRESS": "127.0.0.1"}
        events.unlink(missing_ok=True)
        arguments = [*options, *(f"--set={setting}" for setting in [*settings, "mesh={fsdp: 2}"])]
        processes = [
            trainer(
                recipe,
                *arguments,
                f"--events={worker}.events",
                program=("-c", NUMBERED_IN_REVERSE),
                PODCTL_PROCESS_ID=worker,
                **shared,
            )
            for worker in "01"
        ]
        outputs = [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], outputs
        assert [re.search(r"JAX's process (\d)", output)[1] for output in outputs] == ["1", "0"]
        return Training(list(read_events(events.read_bytes().splitlines(keepends=True)))).of("step", "loss")

    unbroken = losses_in_reverse()
    shutil.rmtree(recipe.parent / "checkpoints/small/4")
    resumed = losses_in_reverse("--resume")

    assert unbroken == pytest.approx(train_here(recipe, "alone", *settings).of("step", "loss"), rel=1e-5)
    assert resumed == {3: unbroken[3], 4: unbroken[4]}
