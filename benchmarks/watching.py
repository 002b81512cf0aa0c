"""What watching costs a run, and a refresh as logs grow: `.venv/bin/python -m benchmarks.watching`.

Run `scripts/test --quick` once first. It needs two cores: one is the worker, the other the control node.

The worker is polled each second. Its step rates in paired windows, watched and unwatched, are too noisy to
show 1%. So this also counts the CPU time of all that monitors the trainer, as a share of the trainer's.
That leaves out the uploader's start, which takes about a second.
"""

import collections
import contextlib
import itertools
import socket
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.bench import bench
from podctl.remote.worker.coordination.link import Link
from podctl.runs.monitor.logs import LogReader
from podctl.runs.records.record import LOG
from tests.support.cli import Podctl, processes_under, wait_for
from tests.support.corpus import write_small_recipe
from tests.support.openssh import Hosts

PAIRS, WINDOW_SECONDS = 40, 3
LINES = 20_000
CHATTER = """
import json, os, sys, time
with open(os.environ["PODCTL_EVENTS"], "a") as events:
    for step in range(1, int(sys.argv[1]) + 1):
        print(step, "x" * 200)
        print(json.dumps({"event": "step", "step": step, "loss": 1 / step}), file=events)
time.sleep(3600)
"""
# Inside the trainer, its thread's time cannot be told from the rest. So a second one beats on the same core.
HEARTBEAT = """
import os, sys
from trainer.runtime.heartbeat import Heartbeat
Heartbeat(os.open(os.devnull, os.O_WRONLY))
sys.stdin.read()
"""
COORDINATOR = """
import sys, threading
from podctl.remote.worker.coordination.coordinator import Coordinator
from podctl.remote.worker.coordination.members import Members
orders = {"workers": int(sys.argv[1]), "hang_seconds": 90, "max_restarts": 0, "restarts_spent": 0}
orders |= {"heartbeat_seconds": None, "turn": None, "is_in_cloud": False, "command": {"xla_flags": {}}}
members = Members("127.0.0.1", orders["workers"], "token", 1)
print(members.port, flush=True)
threading.Thread(target=Coordinator(members, orders, lambda verdict: False).run, daemon=True).start()
sys.stdin.read()
"""
BEAT_SECONDS, BEATS = 0.5, 40


def python(program: str, *arguments: object) -> subprocess.Popen[bytes]:
    """It ends with its input."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def cpu_seconds_of(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def cpu_seconds(podctl: Podctl, heartbeat: int) -> collections.Counter[str]:
    """Of the worker's processes, by their part."""
    seconds = collections.Counter({"heartbeat": cpu_seconds_of(heartbeat)})
    for process in processes_under(podctl.folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            line = " ".join(process.cmdline())
            parts = {"trainer.uploader": "uploader", "-m trainer": "trainer", "runner": "runner"}
            part = next((part for mark, part in parts.items() if mark in line), "SSH and agent")
            seconds[part] += cpu_seconds_of(process.pid)
    return seconds


def cost(podctl: Podctl) -> None:
    """Windows with and without a poll each second, which is what `status` and `watch` make."""
    this, (workers_core, own_core) = psutil.Process(), psutil.Process().cpu_affinity()[:2]
    this.cpu_affinity([workers_core])
    settings = ["--set", "train={steps: 1000000, batch_size: 64}", "--set", "checkpoint.every=1000000"]
    podctl(
        "launch",
        write_small_recipe(podctl.folder),
        "--pod",
        "local:1",
        "--name",
        "job",
        "--detach",
        *settings,
    )
    heartbeat = python(HEARTBEAT)
    this.cpu_affinity([own_core])
    podctl.wait_for_status("job", lambda status: status["step"] > 50)
    wait_for(lambda: any(podctl.folder.rglob("events.out.tfevents.*")))  # The uploader's imports are done.
    edges = []
    with heartbeat, podctl.supervisor("job") as supervisor:
        supervisor.update()
        before = cpu_seconds(podctl, heartbeat.pid)
        for is_watched in itertools.islice(itertools.cycle([True, False, False, True]), 2 * PAIRS):
            began = time.time()
            for _ in range(WINDOW_SECONDS):
                if is_watched:
                    supervisor.update()
                time.sleep(1)
            edges.append((is_watched, began, time.time()))
        used = cpu_seconds(podctl, heartbeat.pid) - before
    times, rates = [row["time"] for row in podctl.metrics("job")], {True: [], False: []}
    podctl("stop", "job", "--force")
    for is_watched, began, ended in edges:
        inside = [moment for moment in times if began <= moment <= ended]
        rates[is_watched].append((len(inside) - 1) / (inside[-1] - inside[0]))
    ratios = [watched / alone for watched, alone in zip(rates[True], rates[False], strict=True)]
    margin = 2 * statistics.stdev(ratios) / PAIRS**0.5
    print(f"Steps a second, watched over unwatched: {statistics.fmean(ratios):.3f} +- {margin:.3f}")
    print(f"  at {statistics.median(rates[False]):.0f} steps a second")
    used["SSH and agent"] *= 2  # They work only in the watched half.
    trainer = used.pop("trainer")
    print(f"All that watches takes {used.total() / trainer:.2%} of the trainer's CPU time")
    for part, seconds in used.most_common():
        print(f"  {part}: {seconds / trainer:.2%}")


def coordinating(workers: int) -> float:
    """The share of a core that the coordinator takes. The runners are only their links, beating in turn."""
    beat = {"activity": "step", "is_waiting": True, "step_seconds": 0.5, "retry_seconds": 0}
    beat |= {"silent_seconds": 0, "stopped_seconds": 0, "round": 0, "saved_step": 0, "has_stepped": True}
    with python(COORDINATOR, workers) as coordinator, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", int(coordinator.stdout.readline()))
        links = [Link(stack.enter_context(socket.create_connection(address))) for _ in range(workers)]
        for worker, link in enumerate(links):
            link.send({"kind": "hello", "worker": worker, "token": "token", "attempt": 1})
        before, began, heard = cpu_seconds_of(coordinator.pid), time.monotonic(), []
        for turn, (step, link) in enumerate(itertools.product(range(BEATS), links)):
            time.sleep(max(began + turn * BEAT_SECONDS / workers - time.monotonic(), 0))
            link.send({"kind": "beat", "step": step, "done_step": step, "mark": [step], **beat})
            heard += [message["kind"] for message in link.receive()]
        assert heard == ["start"] * workers, collections.Counter(heard)
        return (cpu_seconds_of(coordinator.pid) - before) / (time.monotonic() - began)


def refresh(podctl: Podctl) -> None:
    sizes = {"small": LINES, "large": 10 * LINES}
    seconds = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        polls, hosts = {}, stack.enter_context(contextlib.closing(Hosts(podctl)))
        for name, lines in sizes.items():
            hosts.pod(name, 2)
            podctl(
                "launch", "--pod", name, "--name", name, "--detach", "--", "python3", "-uc", CHATTER, lines
            )
            podctl.wait_for_status(name, lambda status, last=lines: status["step"] == last)
            polls[name] = stack.enter_context(podctl.supervisor(name)), LogReader([0])
        for _, (name, (supervisor, reader)) in itertools.product(range(100), polls.items()):
            began = time.perf_counter()
            supervisor.update()
            seconds["status", name].append((between := time.perf_counter()) - began)
            supervisor.copy_files(LOG, reader.workers)
            collections.deque(reader.new_output(supervisor.run, is_last_call=False), maxlen=0)
            seconds["logs -f", name].append(time.perf_counter() - between)
    for view in ("status", "logs -f"):
        small, large = (statistics.median(seconds[view, name]) for name in sizes)
        print(f"A refresh of {view}: {1e3 * small:.2f} ms, and {large / small:.2f} of that with 10x the logs")


if __name__ == "__main__":
    few, many = coordinating(32), coordinating(256)
    print(f"Coordinating 256 workers takes {many:.1%} of a core, {many / few:.1f} times what 32 do")
    with bench() as command:
        refresh(command)
    with bench() as command:
        cost(command)
