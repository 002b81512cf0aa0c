"""`metrics` and `logs` of a long run, and `runs` with a frozen pod: `.venv/bin/python -m benchmarks.history`.

Run `scripts/test --quick` once first. The peer is an earlier podctl, from this checkout's history.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import bench
from benchmarks.table import record, seconds_for
from tests.support.cli import ROOT, Podctl, wait_for
from tests.support.openssh import Hosts
from tests.support.relay import Relay

RELEASE = "9648203"
EVENTS, LOG_BYTES, LINE_BYTES = 1_000_000, 500_000_000, 100
WORKERS = 8  # Each keeps 64 MiB of its log.
MAX_MEGABYTES, MAX_SECONDS_FOR_RUNS = 150, 5
CHATTER = f"""
import json, os, sys
for line in range({LOG_BYTES // LINE_BYTES // WORKERS}):
    sys.stdout.write(f"line {{line}} ".ljust({LINE_BYTES - 1}, "x") + "\\n")
sys.stdout.flush()
with open(os.environ["PODCTL_EVENTS"], "a") as events:
    for step in range(1, {EVENTS} + 1) if os.environ["PODCTL_WORKER"] == "0" else ():
        event = {{"event": "step", "step": step, "loss": 1 / step, "tokens_per_second": 1e5 + step}}
        print(json.dumps(event), file=events)
"""
# A process of its own, because a child's peak memory starts at that of its parent.
METER = """
import os, sys
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6, file=sys.stderr)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float
    lines: int


def cost(podctl: Podctl, *arguments: str) -> Cost:
    metered = Podctl(podctl.folder, podctl.variables, [sys.executable, "-Sc", METER, *podctl.command])
    with metered.spawn(*arguments, PODCTL_KEEP_SECONDS="0", PYTHONUNBUFFERED="") as process:
        lines = sum(block.count(b"\n") for block in iter(lambda: process.stdout.buffer.read(1 << 20), b""))
        said = process.stderr.read()
    assert process.returncode == 0, said
    return Cost(*map(float, said.split()[-2:]), lines)


def compare(what: str, sides: list[Podctl], lines: int, *arguments: str) -> None:
    ours, theirs = (cost(side, *arguments) for side in sides)
    assert ours.lines == theirs.lines == lines, (ours, theirs)
    record(f"{what}, CPU time", f"podctl at {RELEASE}", ours.cpu_seconds, theirs.cpu_seconds, "s", "≤ 0.333")
    record(f"{what}, memory", "The limit", ours.megabytes, MAX_MEGABYTES, "MB", "≤ 1")
    print(f"At {RELEASE} it took {theirs.megabytes:.0f} MB.")


@contextlib.contextmanager
def released() -> Iterator[Podctl]:
    with bench() as podctl:  # `python -m podctl` looks in the working folder first.
        archive = subprocess.check_output(["git", "archive", RELEASE, "podctl", "trainer"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=podctl.folder, check=True)
        yield podctl


def run_chatter(podctl: Podctl) -> None:
    podctl("launch", "--pod", f"local:{WORKERS}", "--name", "own", "--detach", "--", "python3", "-c", CHATTER)
    wait_for(lambda: podctl.status("own")["state"] == "succeeded", seconds=600, pause=2)


def store_trainers_run(podctl: Podctl) -> None:
    """The sample of run record version 1, which both read, with its last step's event repeated."""
    folder = Path(shutil.copytree(ROOT / "tests/formats/v1/state/runs/old", podctl.home / "runs/old"))
    path = max(folder.glob("attempt-*/*.events.jsonl"))
    last = [event for event in map(json.loads, path.read_bytes().splitlines()) if event["event"] == "step"][
        -1
    ]
    with path.open("a") as file:
        for step in range(last["step"] + 1, EVENTS + 1):
            print(json.dumps(last | {"step": step, "loss": 1 / step}), file=file)


def store_compact_events(podctl: Podctl) -> None:
    sample = ROOT / "tests/formats/v2/state/runs/own"
    folder = Path(shutil.copytree(sample, podctl.home / "runs/compact"))
    with (folder / "attempt-1/worker-0.events.jsonl").open("w") as file:
        file.writelines(
            f'{{"step":{step},"loss":{1 / step},"event":"step"}}\n' for step in range(1, EVENTS + 1)
        )
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"name": "compact"}))


def frozen_pod(podctl: Podctl) -> None:
    with contextlib.closing(Hosts(podctl)) as hosts:
        (server,) = hosts.pod("direct", 1)
        with Relay(server.port) as relay:
            hosts.add_pod("frozen", [relay.host])
            podctl("launch", "--pod", "frozen", "--name", "frozen", "--detach", "--", "sleep 600")
            podctl("runs")
            relay.freeze()
            server.process.send_signal(signal.SIGSTOP)
            # Over the connection that was kept, and over a new one.
            seconds = [seconds_for(podctl, "runs")]
            podctl.end_keepers()
            seconds.append(seconds_for(podctl, "runs"))
            assert podctl.json("runs", "--json")[-1]["state"] == "stalled"
            server.process.send_signal(signal.SIGCONT)
    record("`runs`, with a frozen pod", "The limit", max(seconds), MAX_SECONDS_FOR_RUNS, "s", "≤ 1")


if __name__ == "__main__":
    with bench() as current, released() as earlier:
        for side in (current, earlier):
            store_trainers_run(side)
            store_compact_events(side)
            run_chatter(side)
        compare("`metrics` of the trainer", [current, earlier], EVENTS, "metrics", "old")
        # The first command after the run's end also copies the other's files.
        compare("`logs` from a pod", [current, earlier], LOG_BYTES // LINE_BYTES, "logs", "own")
        compare("`metrics` of your own program", [current, earlier], EVENTS, "metrics", "own")
        compare("`metrics` of events in another spelling", [current, earlier], EVENTS, "metrics", "compact")
        frozen_pod(current)
