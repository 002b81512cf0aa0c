"""Time launches beside the trainer started by hand: `.venv/bin/python -m benchmarks.launch`.

Run `scripts/test --quick` once first. Packages come from the tests' index on loopback.

It checks that the losses are the same on any pod, times the default job and compares its loss with a byte
bigram model's, and times how soon mistakes are refused. Each time is that of the whole command, with the
environment installed. The slower refusals include starting and ending a local pod.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.bigram import RECIPE, bigram_held_out_loss
from benchmarks.table import seconds_for
from tests.support.cli import Podctl
from tests.support.corpus import ALIAS_BOMB, SMALL_RECIPE, write_small_recipe
from tests.support.index import PackageIndex
from tests.support.openssh import free_port

PODS = ["local:2", "local:4", "local:2 --cpu-devices 2 --set mesh.data=2", "local:4 --set mesh.tensor=2"]


def same_losses(podctl: Podctl, recipe: Path) -> None:
    print("Largest difference from one worker's loss over 20 steps, in float32")
    podctl("launch", recipe, "--pod", "local:1", "--name", "one")
    for number, options in enumerate(PODS):
        podctl("launch", recipe, "--name", f"many-{number}", "--pod", *options.split())
        pairs = zip(podctl.losses("one"), podctl.losses(f"many-{number}"), strict=True)
        print(f"  {options:45} {max(abs(one - many) for one, many in pairs):.1e}")


def default_job(podctl: Podctl) -> None:
    launched = seconds_for(podctl, "launch", "--pod", "local", RECIPE, "--name", "default")
    events = podctl.folder / "events.jsonl"
    command = [sys.executable, "-m", "trainer", RECIPE, "--platform", "cpu", "--events", events]
    by_hand = seconds_for(lambda: subprocess.run(command, cwd=podctl.folder, check=True, capture_output=True))
    last = [
        event for event in map(json.loads, events.read_text().splitlines()) if event["event"] == "held_out"
    ][-1]
    loss, bigram = podctl.status("default")["held_out_loss"], bigram_held_out_loss()
    print("The default job, once installed")
    print(f"  launched on 2 workers     {launched:.0f} s, held-out loss {loss:.3f}")
    print(f"  one process by hand       {by_hand:.0f} s, held-out loss {last['loss']:.3f}")
    print(f"  ratio of the times        {launched / by_hand:.2f}")
    print(f"  byte bigram               held-out loss {bigram:.3f}; ours is {loss / bigram:.2f} of it")


def refusals(podctl: Podctl, recipe: Path) -> None:
    for name, text in {
        "key": SMALL_RECIPE.replace("lanes", "lains"),
        "yaml": "a: [",
        "bomb": ALIAS_BOMB,
    }.items():
        (podctl.folder / f"{name}.yml").write_text(text)
    (podctl.folder / "empty").touch()
    podctl("pod", "add", "down", "--hosts", f"127.0.0.1:{free_port()}", "--ssh-config", "empty")
    cases = {
        "misspelt key": "local key.yml",
        "broken YAML": "local yaml.yml",
        "alias bomb": "local bomb.yml",
        "batch and mesh": "local small.yml --set train.accumulation=8",
        "missing data file": "local small.yml --set data.sources.0.files=gone.jsonl",
        "unreachable worker": "down small.yml",
        "unshared folder": "local small.yml --set checkpoint.dir=~/ckpt",
        "name in use": "local small.yml --name default",
        "busy pod": "local:1 small.yml",
    }
    podctl("pod", "rm", "local")  # so that each case also pays for starting the servers
    times = {}
    for name, arguments in cases.items():
        if name == "busy pod":
            endless = ["--name", "busy", "--detach", "--set", "train.steps=1e6"]
            times["(an accepted relaunch, to its start)"] = seconds_for(
                podctl, "launch", "--pod", "local:1", recipe, *endless
            )
        command = [
            1 if name in ("unreachable worker", "busy pod") else 2,
            "launch",
            "--pod",
            *arguments.split(),
        ]
        times[name] = statistics.median(seconds_for(podctl.fails, *command) for _ in range(3))
    podctl("stop", "busy", "--force")
    floor = statistics.median(seconds_for(podctl, "--help") for _ in range(5))
    print(f"Refusals, median of 3, beside `podctl --help` at {floor:.2f} s")
    for name, seconds in times.items():
        print(f"  {name:38} {seconds:.1f} s  {seconds / floor:.0f}x")


def main() -> None:
    os.environ.pop("SSH_AUTH_SOCK", None)
    with tempfile.TemporaryDirectory() as folder, PackageIndex() as index:
        podctl = Podctl(Path(folder), index.variables)
        recipe = write_small_recipe(podctl.folder)
        try:
            same_losses(podctl, recipe)
            default_job(podctl)
            refusals(podctl, recipe)
        finally:
            for pod in json.loads(podctl("pod", "ls", "--json")):
                podctl("pod", "rm", pod["name"], "--yes")


if __name__ == "__main__":
    main()
