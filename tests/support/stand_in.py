"""Small programs in the trainer's place, under the real runners of the pod `lab`."""

import sys

from podctl.deploy.reservation import reserve
from podctl.pods.reference import PodRef
from podctl.pods.registry import find_pod
from podctl.remote.agents.fleet import Fleet
from podctl.runs.jobs.launch import DeployedJob, WorkerCommand
from podctl.runs.records.record import Attempt, Policy, Run
from podctl.runs.supervisor.attempts import attempt_orders, start
from podctl.runs.supervisor.policy import Hooks
from tests.support.cli import ROOT, wait_for
from tests.support.corpus import make_recipe
from tests.support.openssh import other_than_servers

PRELUDE = """
import json, os, signal, subprocess, sys, time
worker = int(os.environ["PODCTL_WORKER"])
with open("lives", "ab") as file:
    life = file.tell()
    file.write(b".")
def emit(event, **fields):
    with open(os.environ["PODCTL_EVENTS"], "a") as file:
        print(json.dumps({"version": 1, "event": event, **fields}), file=file)
def step(number=1):
    emit("step", step=number, loss=2.5, tokens_per_second=10.0)
"""
WITH_A_HEARTBEAT = """
from trainer.runtime.heartbeat import Heartbeat, enable_stack_dumps
enable_stack_dumps()
heartbeat = Heartbeat.from_environment()
"""
SETTINGS = make_recipe(train={"steps": 9}, checkpoint={"dir": "/nowhere"}).to_settings()
SLEEP = "step(); time.sleep(600)"


def begin(program, before_start=lambda: None, orders=(), xla_flags=(), **policy):
    """Start the run `job`, and hang up."""
    attempt = Attempt(
        number=1,
        pod="lab",
        workers=3,
        platform=None,
        cpu_devices=1,
        settings=SETTINGS,
        started=0,
        policy=Policy(**policy),
    )
    command = {"arguments": [sys.executable, "-Su", "program.py"], "variables": {"PYTHONPATH": str(ROOT)}}
    command |= dict.fromkeys(("user", "uploader", "resume_flags")) | {"xla_flags": dict(xla_flags)}
    commands = dict.fromkeys(range(3), WorkerCommand(command, {"program.py": PRELUDE + program}))
    with Fleet(find_pod(PodRef("lab")).workers()) as fleet:
        reserve(fleet, "lab", "job")
        before_start()
        start(
            fleet,
            Run.new("job"),
            attempt,
            DeployedJob(commands, {}),
            lambda run: attempt_orders(run, Hooks(), None, None) | dict(orders),
        )


def running_pids(podctl):
    status = podctl.wait_for_status("job", lambda status: all(worker["step"] for worker in status["workers"]))
    assert status["state"] == "running"
    return [worker["pid"] for worker in status["workers"]]


def assert_only_servers_run(podctl):
    wait_for(lambda: not other_than_servers(podctl.folder))


def causes(status):
    return [restart["cause"] for restart in status["restart_causes"]]
