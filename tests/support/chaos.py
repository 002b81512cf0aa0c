"""Faults for a run on the loopback Cloud TPU. It finds its victims on their disks, and not through podctl."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil

from tests.support.cli import is_alive, processes_under, wait_for

KINDS = (
    *("sigkill", "sigstop", "sigterm", "kill_during_save"),
    *("restart_sshd", "kill_runner", "kill_watch", "preempt"),
)
_SECONDS_TO_RECOVER = 400


def saved_weights(checkpoint):
    reader = ocp.PyTreeCheckpointer()
    tree = reader.metadata(Path(checkpoint, "weights")).item_metadata.tree
    wanted = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    arrays = jax.tree.leaves(reader.restore(Path(checkpoint, "weights"), restore_args=wanted))
    assert arrays
    return [array.tobytes() for array in arrays]


def damage(checkpoint, writer="*"):
    """Flip bits in the largest file of weights, or the largest that one process wrote."""
    files = Path(checkpoint).glob(f"weights/ocdbt.process_{writer}/d/*")
    path = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 0x10
    path.write_bytes(content)


class Chaos:
    """Each fault is a method that takes a worker's number."""

    def __init__(self, podctl, cloud, run, folder):
        self._podctl, self._cloud, self._run, self._folder = podctl, cloud, run, folder
        self._spent = set()  # trainers that a fault has doomed
        self.watch_log = podctl.folder / "watch.log"
        self._start_watch()

    def wait_for_trainers(self, *, training):
        """Until every worker has a trainer that no fault has touched, and if asked, it has done a step."""

        def check():
            assert self.watch.poll() is None, self.watch_log.read_text()
            states = self._states()
            is_new = states and all(state["pid"] and state["pid"] not in self._spent for state in states)
            has_stepped = all(not state["is_recovering"] and state["step_seconds"] for state in states)
            return is_new and (has_stepped or not training) and states

        return wait_for(check, _SECONDS_TO_RECOVER, pause=0.05)

    def sigkill(self, worker):
        self._signal(worker, signal.SIGKILL)

    def sigstop(self, worker):
        self._signal(worker, signal.SIGSTOP)

    def sigterm(self, worker):
        self._signal(worker, signal.SIGTERM)

    def kill_during_save(self, worker):
        pid, began = self.wait_for_trainers(training=True)[worker]["pid"], time.time()

        def is_being_written():
            with contextlib.suppress(FileNotFoundError):
                return any(
                    path.stat().st_mtime > began for path in self._folder.glob("*.orbax-checkpoint-tmp*")
                )

        wait_for(is_being_written, pause=0.002)
        os.kill(pid, signal.SIGKILL)
        self._doom()

    def restart_sshd(self, worker):
        server = self._servers()[worker]
        server.stop()
        time.sleep(1)
        server.start()

    def kill_runner(self, worker):
        os.kill(self._doom()[worker]["runner"][0], signal.SIGKILL)

    def kill_watch(self, _):
        self.watch.kill()
        self.watch.wait()
        self._start_watch()

    def preempt(self, _):
        self._doom()
        (node,) = self._cloud.live_nodes()
        self._cloud.preempt(node)

    def left_running(self):
        """All but the SSH servers, and the connections that `status` keeps."""
        self._podctl.end_keepers()

        def others():
            with contextlib.suppress(psutil.NoSuchProcess):
                return [
                    each.cmdline() for each in processes_under(self._podctl.folder) if each.name() != "sshd"
                ]

        with contextlib.suppress(AssertionError):
            wait_for(lambda: others() == [], seconds=15)
        return others() + [pid for pid in self._spent if pid and is_alive(pid)]

    def _start_watch(self):
        with self.watch_log.open("a") as log:
            self.watch = self._podctl.spawn("watch", self._run, output=log)

    def _servers(self):
        return [server for node in self._cloud.live_nodes() for server in self._cloud.servers[node["name"]]]

    def _state_files(self):
        """Of the newest attempt, once every worker has one."""
        found = [
            list(server.home.glob(f".podctl/runs/{self._run}-*/attempt-*/worker-*/state.json"))
            for server in self._servers()
        ]
        number = lambda path: int(path.parts[-3].removeprefix("attempt-"))  # noqa: E731
        return [max(paths, key=number) for paths in found] if all(found) else []

    def _states(self):
        return [json.loads(path.read_bytes()) for path in self._state_files()]

    def _doom(self):
        states = self._states()
        self._spent.update(state["pid"] for state in states)
        return states

    def _signal(self, worker, number):
        os.kill(self._doom()[worker]["pid"], number)
