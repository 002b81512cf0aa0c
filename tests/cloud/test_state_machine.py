"""Commands and faults in random order, on one spot pod. After each, two rules must hold.

1. A run is what was launched. A refused request and a look at a run change nothing.
2. Nothing is deleted that exists nowhere else. Only a preemption may take an unfinished run's files.

`--hypothesis-seed N` tries other orders. The test's folder has a `commands.log`.
"""

import itertools
import json
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.cli import wait_for, write
from tests.support.corpus import write_small_recipe
from tests.support.storage import STORAGE, bucket_for, create_pod, rescued

# It notes each start, saves a checkpoint, and waits to be told its exit status.
PROGRAM = """
import json, os, sys, time
run, shared = os.environ["PODCTL_RUN"], sys.argv[1]
def save(name):
    found = open(name).read() if os.path.exists(name) else None
    content = f"{{name}} of {{run}} at {{time.time_ns()}}"
    open("draft.env", "w").write(content)
    note = dict(run=run, version={version}, path=os.path.abspath(name), found=found, content=content)
    os.rename("draft.env", name)
    with open(f"{{shared}}/journal", "a") as journal:
        journal.write(json.dumps(note) + "\\n")
save("ckpt.txt")
while not os.path.exists(f"{{shared}}/exit-{{run}}"):
    time.sleep(0.05)
status = int(open(f"{{shared}}/exit-{{run}}").read())
if not status:
    save("model.bin")
sys.exit(status)
"""
# For the trainer, which only `branch` starts.
TRANSFORM = "print('transform {version}', flush=True)\ndef same(record):\n    return record\n"
LIVE = ("queued", "starting", "running", "stalled", "recovering")


@dataclass
class Expected:
    version: int
    is_program: bool = True
    deletes_pod: bool = False
    has_succeeded: bool = False


class Commands(RuleBasedStateMachine):
    """One rule draws every action. With a rule for each, Hypothesis would leave most out of an example."""

    numbers = itertools.count(1)

    def __init__(self, podctl, in_process, cloud, buckets, done):
        super().__init__()
        self.done = done  # the actions that have not been refused, over all examples
        self.podctl, self.in_process, self.cloud, self.buckets = podctl, in_process, cloud, buckets
        self.folder, self.runs, self.version = podctl.folder, {}, 0
        self.files = {}  # the path of each file that a program wrote: its run and its content
        self.notes_read = len(self.notes())
        self.preempted_homes, self.may_be_deleted = set(), False
        self.edit()
        self.create_pod()

    def teardown(self):
        self.run("pod", "delete", "tpu", "--yes", "--discard")
        for name in self.runs:
            self.run("stop", name)
            self.run("rm", name, "--yes")

    def run(self, *arguments):
        """Returns whether the command succeeded."""
        before = self.records()
        status, *said = self.in_process(*arguments)
        self.log(f"podctl {' '.join(map(str, arguments))}: {status} {said[1].strip()[:300]!r}")
        assert status != 2 or self.records() == before, said
        return status == 0

    def log(self, line):
        with (self.folder / "commands.log").open("a") as file:
            print(line, file=file)

    def records(self):
        return {path: path.read_bytes() for path in self.podctl.home.glob("runs/*/run.json")}

    def attempts(self, name):
        return json.loads((self.podctl.home / f"runs/{name}/run.json").read_bytes())["attempts"]

    def notes(self):
        journal = self.folder / "journal"
        return [json.loads(line) for line in journal.read_text().splitlines()] if journal.exists() else []

    def states(self):
        before = self.records()
        states = {
            name: json.loads(self.in_process("status", name, "--json")[1])["state"] for name in self.runs
        }
        assert self.records() == before
        return states

    def pick(self, *likely):
        """A run, and most often one that is in one of these states."""
        states = self.states()
        return self.draw([name for name in states for _ in range(8 if states[name] in likely else 1)])

    def create_pod(self):
        if not self.cloud.nodes:
            create_pod(self.in_process, "--spot", "--storage", STORAGE, accelerator="v4-8")
            self.may_be_deleted = False

    def start(self, expected, *arguments):
        name = f"run{next(self.numbers)}"
        self.create_pod()
        if self.run(arguments[0], "--name", name, *arguments[1:]):
            self.runs[name] = expected
        return name in self.runs

    def start_program(self, how):
        deletes_pod = self.draw([False, False, True])
        options = [how, "--code", "code", "--max-restarts", 1, *["--on-finish", "delete"] * deletes_pod]
        expected = Expected(self.version, deletes_pod=deletes_pod)
        return self.start(expected, "launch", *options, "--", "python3", "train.py", self.folder)

    @rule(data=st.data())
    def act(self, data):
        """An action that can do something now is likelier. The others stay, since they must be refused."""
        states = set(self.states().values())
        is_lost = bool(self.cloud.nodes) and not self.cloud.live_nodes()
        weights = {
            "edit": 3,  # Hypothesis's first example only repeats the first choice, so that is a cheap one.
            "queue": 1 if is_lost or "queued" in states else 8,
            "launch": 1 if is_lost or "running" in states else 4,
            "finish": 5 * ("running" in states),
            "stop": 2 * bool(states),
            "resume": 5 if states & {"stopped", "failed"} else bool(states),
            "branch": all(each.is_program for each in self.runs.values()),  # Each takes seconds.
            "preempt": 4 * ("running" in states),
            "watch": 20 * ("preempted" in states and bool(self.cloud.nodes)),
            "rm": 2 * bool(states),
            "gc": bool(self.cloud.nodes),
            "delete": bool(self.cloud.nodes) * (6 if is_lost and "preempted" not in states else 1),
        }
        self.draw = lambda choices: data.draw(st.sampled_from(choices))
        action = self.draw([name for name, weight in weights.items() for _ in range(weight)])
        if getattr(self, action)() is not False:
            self.done.add(action)

    def launch(self):
        return self.start_program("--detach")

    def queue(self):
        return self.start_program("--queue")

    def edit(self):
        self.version = next(self.numbers)
        write(self.folder / "code", {"train.py": PROGRAM.format(version=self.version), "ckpt.txt": "stale"})
        write(self.folder, {"own.py": TRANSFORM.format(version=self.version)})

    def finish(self):
        """The program that has the pod ends."""
        for name in [name for name, state in self.states().items() if state == "running"]:
            self.log(f"{name} ends.")
            write(self.folder, {"exit": str(self.draw([0, 0, 3]))})
            gate = (self.folder / "exit").rename(self.folder / f"exit-{name}")
            wait_for(lambda name=name: self.states()[name] not in LIVE)
            gate.unlink()

    def stop(self):
        return self.run("stop", self.pick("running", "queued"))

    def resume(self):
        self.create_pod()
        name = self.pick("stopped", "failed")
        if (has_resumed := self.run("resume", name, "--queue")) and self.runs[name].is_program:
            self.runs[name].version = self.version
        return has_resumed

    def branch(self):
        options = ["--pod", "tpu", "--platform", "cpu", "--queue", "--set", "train.steps=3"]
        return self.start(Expected(self.version, is_program=False), "branch", "base", *options)

    def preempt(self):
        for node in self.cloud.live_nodes():
            self.preempted_homes |= {server.home for server in self.cloud.servers[node["name"]]}
            self.cloud.preempt(node)
            self.log("The pod is preempted.")

    def watch(self):
        """Until all that was preempted is back, or the watcher has ended."""
        lost = [name for name, state in self.states().items() if state == "preempted"]
        before = {name: len(self.attempts(name)) for name in lost}
        watcher = self.podctl.spawn("watch", "--pod", "tpu")

        def is_back():
            is_staging = any(self.podctl.home.glob("preparing/*.json"))
            return not is_staging and all(len(self.attempts(name)) > before[name] for name in lost)

        wait_for(lambda: watcher.poll() is not None or is_back())
        watcher.send_signal(signal.SIGINT)
        try:
            said = watcher.communicate(timeout=20)
        except subprocess.TimeoutExpired:  # Python drops a Ctrl-C that lands in a finalizer, as in an import.
            watcher.send_signal(signal.SIGINT)
            said = watcher.communicate(timeout=60)
        self.log(f"podctl watch, for {lost}: {said}")
        assert not [name for name in lost if self.states()[name] == "preempted" and self.cloud.nodes], said

    def rm(self):
        name = self.pick("succeeded", "failed", "stopped")
        if self.run("rm", name, "--yes", *self.draw([[], ["--checkpoints"]])):
            del self.runs[name]
        return name not in self.runs

    def gc(self):
        return self.run("gc", "--yes")

    def delete(self):
        self.may_be_deleted = True
        return self.run("pod", "delete", "tpu", "--yes")

    def settle(self):
        """Wait until a program has the pod and has saved, or nothing is going on."""

        def settled():
            states = self.states()
            busy = [name for name, state in states.items() if state in LIVE and state != "queued"]
            if not busy:
                return "queued" not in states.values() and [states]
            saves = [note["content"].split()[-1] for note in self.notes() if note["run"] == busy[0]]
            has_saved = saves and int(saves[-1]) / 1e9 > self.attempts(busy[0])[-1]["started"]
            return states[busy[0]] == "running" and has_saved and [states]

        return wait_for(settled)[0]

    @invariant()
    def both_rules_hold(self):
        states = self.settle()
        for note in self.notes()[self.notes_read :]:
            self.notes_read += 1
            assert note["version"] == self.runs[note["run"]].version, note
            if note["path"] in self.files:  # It has started on these machines before.
                assert note["found"] == self.files[note["path"]][1], note
            self.files[note["path"]] = note["run"], note["content"]
        for name, expected in self.runs.items():
            assert states[name] == "succeeded" or not expected.has_succeeded, (name, states)
            if states[name] == "succeeded" and not expected.has_succeeded:
                expected.has_succeeded = True
                self.may_be_deleted |= expected.deletes_pod
                self.check_result(name, expected)
        self.check_files()
        assert self.cloud.nodes or self.may_be_deleted

    def check_result(self, name, expected):
        if expected.is_program:
            assert rescued(self.buckets, name, "model.bin"), name
        else:
            lines = self.in_process("logs", name)[1].splitlines()
            assert {line for line in lines if "] transform" in line} == {f"[0] transform {expected.version}"}

    def check_files(self):
        homes = [
            server.home for node in self.cloud.live_nodes() for server in self.cloud.servers[node["name"]]
        ]
        newest = {
            (run, Path(path).name): (Path(path), content) for path, (run, content) in self.files.items()
        }
        for (run, name), (path, content) in newest.items():
            is_on_pod = any(map(path.is_relative_to, homes)) and path.exists() and path.read_text() == content
            was_preempted = any(map(path.is_relative_to, self.preempted_homes))
            assert is_on_pod or was_preempted or rescued(self.buckets, run, name) == content, (run, name)


@pytest.mark.long
def test_no_order_of_commands_and_faults_loses_work_or_changes_a_run(
    podctl, in_process, cloud, cache, request
):
    podctl.variables["PODCTL_POD"] = "tpu"
    with bucket_for(podctl, cloud, cache) as buckets:
        recipe = write_small_recipe(podctl.folder)
        write(podctl.folder, {"own.py": TRANSFORM.format(version=0)})
        keys = ["train.steps=2", "optimizer.schedule=constant", "optimizer.warmup_steps=0", "data.workers=0"]
        keys += ["data.sources.0.transform=own.py:same"]
        podctl(
            "launch",
            recipe,
            "--pod",
            "local:1",
            "--name",
            "base",
            "--storage",
            STORAGE,
            *(f"--set={key}" for key in keys),
        )

        done, given_seed = set(), request.config.getoption("--hypothesis-seed")

        @seed(int(given_seed or 0))
        def machine():
            return Commands(podctl, in_process, cloud, buckets, done)

        chosen = settings(
            max_examples=2,
            stateful_step_count=70,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(machine, settings=chosen)

    assert given_seed or len(done) == 12, done
