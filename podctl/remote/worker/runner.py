"""Owns the program on one worker, detached from SSH, and obeys the coordinator.

It runs in the attempt's folder, and keeps `state.json` there for the control node.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from . import disk, verdict
from .coordinator import Coordinator
from .link import Link, LinkLost, Message
from .program import Program

STATE_VERSION = 1
_TICK_SECONDS = 0.1
_CONNECT_SECONDS = 10
_ADDRESS_HINT = (
    "Workers must reach worker 0 on any TCP port. Check the firewall, or name worker 0's internal "
    "address with `podctl pod add … --coordinator ADDRESS`."
)


class Runner:
    def __init__(self, orders: dict[str, Any], link: Link) -> None:
        self._orders, self._link, self._worker = orders, link, orders["worker"]
        self._folder = Path.cwd()
        self._program: Program | None = None
        self._outcome: verdict.Outcome | None = None
        self._verdict: dict[str, Any] | None = None
        self._written = b""

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._program.terminate() if self._program else None)
        try:
            while self._verdict is None:
                select.select([self._link.socket], [], [], _TICK_SECONDS)
                self._pass_on_stop_request()
                if self._program and self._outcome is None:
                    self._end(self._program.poll(self._worker))
                for message in self._link.receive():
                    self._obey(message)
                self.write_state()
        except LinkLost as loss:
            culprit = verdict.outcome(0, verdict.FAILED, f"its runner {loss}.")
            self._verdict = verdict.decide([culprit], stop_requested=False)
        finally:
            if self._program:
                self._program.kill()
            self.write_state()
            self._link.socket.close()

    def write_state(self) -> None:
        is_running = self._outcome is None and self._verdict is None
        state = {
            "version": STATE_VERSION,
            "pid": self._program.pid if self._program and is_running else None,
            "latest": self._program.latest if self._program else {},
            "outcome": self._outcome,
            "verdict": self._verdict,
        }
        content = json.dumps(state).encode()
        if content != self._written:
            with contextlib.suppress(OSError):  # A full disk must not cost the others their verdict.
                disk.write_atomically(self._folder / "state.json", content)
                self._written = content

    def _obey(self, message: Message) -> None:
        kind = message.pop("kind")
        if kind == "start":
            self._start(message["program_port"])
        elif kind == "verdict":
            self._verdict = message
        elif self._program is None:
            self._end(verdict.outcome(self._worker, verdict.KILLED, "never started."))
        elif kind == "terminate":
            self._program.terminate()
        elif kind == "kill":
            self._program.kill()

    def _start(self, port: int) -> None:
        host, address = self._link.socket.getpeername()[0], self._link.socket.getsockname()[0]
        coordinator, own = f"[{host}]:{port}" if ":" in host else f"{host}:{port}", self._orders["own"]
        variables = {
            **({"JAX_COORDINATOR_ADDRESS": coordinator} if own else {}),
            **self._orders["variables"],
            "PODCTL_COORDINATOR": coordinator,
            "PODCTL_ADDRESS": address,
            "PODCTL_WORKER": str(self._worker),
            "PODCTL_PROCESS_ID": str(self._worker),
            "PODCTL_PROCESS_COUNT": str(self._orders["workers"]),
        }
        proxies = {name: value for name, value in os.environ.items() if name.endswith("_proxy")}
        if proxies:  # JAX's start-up hangs if gRPC sends it through one.
            unproxied = proxies.get("no_grpc_proxy") or proxies.get("no_proxy")
            variables["no_grpc_proxy"] = ",".join(filter(None, [host, unproxied]))
        try:
            self._program = Program(self._orders["command"], variables, self._folder, own)
        except OSError as error:
            self._end(verdict.outcome(self._worker, verdict.FAILED, f"cannot start the program: {error}."))

    def _end(self, outcome: verdict.Outcome | None) -> None:
        if outcome and self._outcome is None:
            self._outcome = outcome
            self._link.send("ended", outcome=outcome)

    def _pass_on_stop_request(self) -> None:
        request = self._folder / "stop.json"
        with contextlib.suppress(FileNotFoundError):
            self._link.send("stop", seconds=json.loads(request.read_bytes())["seconds"])
            request.unlink()


def _answer(message: dict[str, Any]) -> None:
    """Tell the agent, and let go of its pipe: nothing may tie this process to the SSH session."""
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(message).encode() + b"\n")
    os.dup2(2, 1)


def main() -> None:
    orders = json.load(sys.stdin)
    host, port, coordinating = orders["host"], orders["port"], None
    try:
        if orders["worker"] == 0:
            coordinator = Coordinator(host, orders["workers"], orders["token"], orders["attempt"])
            host, port = coordinator.host, coordinator.port
            coordinating = threading.Thread(target=coordinator.run, daemon=True)
            coordinating.start()
        link = Link(socket.create_connection((host, port), _CONNECT_SECONDS))
    except OSError as error:
        action = "listen at" if orders["worker"] == 0 else "reach worker 0 at"
        _answer({"error": f"cannot {action} {host}: {error.strerror or error}.", "hint": _ADDRESS_HINT})
        return
    link.send("hello", worker=orders["worker"], token=orders["token"], attempt=orders["attempt"])
    runner = Runner(orders, link)
    runner.write_state()
    _answer({"host": host, "port": port})
    runner.run()
    # Before exiting, so that whoever sees this runner gone also finds the worker free.
    os.close(orders["busy_lock"])
    if coordinating:
        coordinating.join()
