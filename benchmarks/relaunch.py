"""Time to the first step, on four workers: `.venv/bin/python -m benchmarks relaunch`.

Each time runs from the command, or the kill, to a step's event, with the default job and an installed
environment. A cold launch has no compile cache. By hand, four trainers start with a warm cache and no SSH.

Before a launch has started its last trainer, about half of the time goes to podctl's imports, a quarter to
SSH, the agents and the checks, and a fifth to the runners. That is mostly CPU time, so the overhead depends
on the machine. It is also noisy: single pairs vary by a second either way.

Of a recovery, about 12% goes to ending the old trainers and starting Python, 35% to imports, 15% to joining
the cluster, 15% to the model's shapes and the data, 13% to loading the checkpoint and the compiled programs,
and 10% to the step.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

from benchmarks.bench import bench
from benchmarks.table import Section, in_turns, record
from podctl.deploy.environment import trainer_variables
from tests.support.cli import QUICK_COMPILE, ROOT, Podctl, wait_for
from tests.support.openssh import free_port

WORKERS, ROUNDS = 4, 5
SETTINGS = ["--set=train.steps=1000000", "--set=checkpoint.every=2"]


def first_step_after(moment: float, paths: list) -> float | None:
    lines = (line for path in paths if path.exists() for line in path.read_text().splitlines(True))
    events = (json.loads(line) for line in lines if line.endswith("\n"))
    return next(
        (each["time"] - moment for each in events if each["event"] == "step" and each["time"] > moment), None
    )


class Launches:
    def __init__(self, podctl: Podctl) -> None:
        self._podctl, self._count, self._storage = podctl, 0, podctl.folder / "storage"

    def launch(self, *, is_cold: bool = False, is_left_running: bool = False) -> float:
        if is_cold:
            shutil.rmtree(self._storage / ".compiled", ignore_errors=True)
        self._count += 1
        place, began = ["--pod", f"local:{WORKERS}", "--storage", self._storage], time.time()
        self._podctl("launch", "llama", *place, "--name", self._name, "--detach", *SETTINGS)
        seconds = self._wait_for_step(began)
        if not is_left_running:
            self._podctl("stop", self._name)
        return seconds

    def recover(self) -> float:
        """From the kill, with the pause before a restart."""
        self.launch(is_left_running=True)
        running = self._podctl.wait_for_status(self._name, lambda now: now["checkpoint_step"])
        os.kill(running["workers"][0]["pid"], signal.SIGKILL)
        seconds = self._wait_for_step(time.time())
        logs = self._podctl("logs", self._name)
        assert logs.count(" 0 of ") == 0, logs
        self._podctl("stop", self._name, "--force")
        return seconds

    def by_hand(self) -> float:
        self._count += 1
        events, began = self._podctl.folder / f"{self._name}.jsonl", time.time()
        command = [sys.executable, "-m", "trainer", ROOT / "recipes/llama.yml", "--platform=cpu", *SETTINGS]
        command += [f"--name={self._name}", f"--set=checkpoint.dir={self._storage}"]
        shared = self._podctl.variables | trainer_variables("cpu", 1, str(ROOT))
        shared |= {"PODCTL_COORDINATOR": f"127.0.0.1:{free_port()}", "PODCTL_ADDRESS": "127.0.0.1"}
        trainers = [
            subprocess.Popen(
                command + [f"--events={events}"] * (number == 0),
                env=shared | {"PODCTL_PROCESS_ID": str(number), "PODCTL_PROCESS_COUNT": str(WORKERS)},
                stdout=subprocess.PIPE,
                text=True,
            )
            for number in range(WORKERS)
        ]
        try:
            return wait_for(lambda: first_step_after(began, [events]), 300, pause=0.5)
        finally:
            for trainer in trainers:
                trainer.kill()
            assert not any(" 0 of " in trainer.communicate()[0] for trainer in trainers), "the cache was cold"

    @property
    def _name(self) -> str:
        return f"run{self._count}"

    def _wait_for_step(self, began: float) -> float:
        pattern = f"pods/*/worker-0/.podctl/runs/{self._name}-*/*/*/events.jsonl"
        return wait_for(
            lambda: first_step_after(began, list(self._podctl.home.glob(pattern))), 400, pause=0.5
        )


if __name__ == "__main__":
    with bench() as podctl:
        for name in QUICK_COMPILE:
            del podctl.variables[name]
        launches = Launches(podctl)
        podctl(
            "data", "preview", "llama", "--hardware=cpu", "--steps=1", f"--pod=local:{WORKERS}"
        )  # installs
        # Each environment writes its own bytecode.
        launches.launch()
        launches.by_hand()
        seconds = in_turns(
            {
                "first": lambda: launches.launch(is_cold=True),
                "relaunch": launches.launch,
                "by hand": launches.by_hand,
                "recovery": launches.recover,
            },
            ROUNDS,
        )
    cold, relaunch, by_hand = seconds["first"], seconds["relaunch"], seconds["by hand"]
    record(
        Section.LAUNCH,
        "Relaunch to step 1",
        "Trainers started by hand",
        relaunch,
        by_hand,
        "s",
        as_difference=True,
    )
    record(Section.LAUNCH, "Relaunch to step 1", "Cold launch", relaunch, cold, "s")
    record(Section.LAUNCH, "Crash to next step", "Cold launch", seconds["recovery"], cold, "s")
