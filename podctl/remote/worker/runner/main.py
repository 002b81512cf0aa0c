"""The runner's main loop. It owns the program on one worker, outlives SSH, and obeys the coordinator.

It runs in the attempt's folder, and keeps `state.json` there for the control node.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Mapping

from ..coordination.coordinator import Coordinator
from ..coordination.hangs import Limits
from ..coordination.link import (
    FromCoordinator,
    FromRunner,
    Hello,
    Link,
    LinkLost,
    Precautions,
    ProcessEnded,
    Progress,
)
from ..coordination.members import Members
from ..protocol import verdict
from ..protocol.errors import Refusal
from ..protocol.orders import Orders, RunnerInput
from ..protocol.state import RunnerRestart, RunnerState
from ..system import process_tree
from . import hooks, jobs
from .log import Log
from .process import NO_PROCESS_STATE, ManagedProcess
from .state_file import StateFile
from .stop_requests import Signals, StopRequests
from .turn import Turn
from .uploading import Uploads

_BEAT_SECONDS = 0.5
_SWEEP_SECONDS = 0.02
_NEXT_IN_QUEUE_SECONDS = 0.1
_CONNECT_SECONDS = 10
_ADDRESS_HINT = (
    "Workers must reach worker 0 on any TCP port. Check the firewall, or name worker 0's internal "
    "address with `podctl pod add … --coordinator ADDRESS`."
)
_WITHOUT_FLAGS = (
    "The run goes on without podctl's XLA flags, since it could not start with them, and may be slower. "
    "`podctl bench --tune` finds flags that work, for new runs."
)


class Runner:
    def __init__(
        self, orders: Orders, link: Link[FromRunner, FromCoordinator], turn: Turn, alive_lock: int
    ) -> None:
        self._orders, self._link, self._worker = orders, link, orders["worker"]
        self._folder = Path.cwd()
        self._limits = Limits(orders["hang_seconds"])
        self._log, self._state_file = Log(self._folder), StateFile(self._folder)
        self._notifier = hooks.Notifier(orders)
        self._uploads = Uploads(orders["command"], self._log)
        self._turn, self._alive_lock = turn, alive_lock
        self._events = jobs.event_summary(orders, self._folder)
        self._stop_requests = StopRequests(self._folder)
        self._notices: list[str] = []
        self._round, self._is_restart_pending = 0, False
        self._process: ManagedProcess | None = None
        self._outcome: verdict.Outcome | None = None
        self._suspect: verdict.Outcome | None = None
        self._verdict: verdict.Verdict | None = None
        self._restarts: list[RunnerRestart] = []
        self._precautions = Precautions(is_without_flags=False, compiles_anew=False)
        self._refused_flags: str | None = None
        self._recovering_from: str | None = orders["recovering_from"]
        self._is_cut_off = self._had_notice = self._is_last = False
        self._undeleted: str | None = None
        self._written: tuple[object, ...] = ()
        self._written_milestones: tuple[object, ...] = ()
        self._written_rank: float | None = None
        self._beat_at = 0.0

    def run(self) -> None:
        signals = Signals(on_sigterm=lambda: self._notices.append("SIGTERM"))
        try:
            while self._verdict is None:
                self._wait(signals)
                self._tick()
        except LinkLost as loss:
            culprit = verdict.outcome(0, verdict.LOST, f"its runner {loss}.")
            self._verdict = verdict.decide([culprit], stop_requested=False)
            if self._worker == 1:  # Worker 0 usually sends the notifications, but it is gone.
                self._notify("failed", verdict.describe(culprit))
        except Exception:
            self._log.say(f"the runner failed:\n{traceback.format_exc()}")
            raise
        finally:
            if self._process:
                self._process.kill()
        self._finish(self._verdict)

    def write_state(self) -> None:
        self._written_rank = self._turn.rank
        has_succeeded = self._verdict is not None and self._verdict["state"] == "succeeded"
        state: RunnerState = {
            "outcome": self._outcome,
            "verdict": self._verdict,
            "suspect": self._suspect,
            "restarts": self._restarts,
            "is_recovering": self._recovering_from is not None,
            "refused_flags": self._refused_flags,
            "is_waiting": self._turn.is_waiting,
            "rank": self._written_rank,
            "stored_rank": self._uploads.stored_rank,
            "leaves_deletion": has_succeeded and bool(self._orders["deletion"]) and not self._is_last,
            "undeleted": self._undeleted,
            **self._events.state(),
        }
        is_running = self._outcome is None and self._verdict is None
        state.update(self._process.state() if self._process and is_running else NO_PROCESS_STATE)
        self._state_file.write(state)

    def leave_pod(self, copies: Mapping[int, str | None]) -> None:
        """Delete the pod or release the worker. Worker 0 calls this once all other runners have finished."""
        assert self._verdict is not None
        if self._is_last:
            from .leaving import delete_pod_unless_needed

            self._undeleted = delete_pod_unless_needed(
                self._orders, self._turn, self._verdict, copies, self._log, self.write_state
            )
        self._turn.release(self._verdict)
        if self._undeleted:
            self._log.say(f"warning: {self._undeleted}")
            self._notify("undeleted", self._undeleted)
            self._wait_for_helpers()

    def _tick(self) -> None:
        for seconds in self._stop_requests.take():
            self._link.send({"kind": "stop", "seconds": seconds})
        if self._process and self._outcome is None:
            while self._notices:
                self._had_notice = True
                self._process.terminate(self._notices.pop())
            self._end(self._process.poll())
            if self._precautions["is_without_flags"] and self._events.has_stepped and not self._refused_flags:
                (self._refused_flags,) = self._orders["command"]["xla_flags"].values()
                self._events.warn(_WITHOUT_FLAGS)
        else:
            self._notices.clear()
        process_tree.reap_orphans(self._process.pid if self._process else None)
        for message in self._link.receive():
            self._handle(message)
        if self._turn.is_waiting:
            self._wait_for_turn()
        else:
            self._check_link()
        if self._is_restart_pending and self._outcome:
            self._make_ready()
        elif self._recovering_from and self._process and self._process.is_under_way:
            self._notify_from_leader("recovered", self._recovering_from)
            self._recovering_from = None
        self._report()

    def _wait_for_turn(self) -> None:
        """Take the worker when the run's turn comes. A silent link is harmless, since nothing runs yet."""
        if self._verdict is None and self._turn.take():
            failure = self._turn.failure_of_awaited_run()
            if failure is None:
                self._link.send({"kind": "ready", "round": 0})
            elif failure["state"] == "stopped":
                self._link.send({"kind": "stop", "seconds": 0})
            elif failure["culprit"]:
                self._send_outcome(failure["culprit"])
        elif self._turn.may_reserve and self._turn.busy_lock is None:
            if self._turn.rank != self._written_rank:  # The uploader reads the rank from the state.
                self.write_state()
            self._uploads.store_rank(self._written_rank)

    def _wait(self, signals: Signals) -> None:
        """Wait for the next beat, a message or a signal.

        Output is stored as it arrives, so that the program never blocks on its pipe.
        """
        output = self._log.fileno()
        files = [output, self._link.socket.fileno(), signals.fileno()]
        while True:
            seconds = max(self._beat_at + _BEAT_SECONDS - time.monotonic(), 0)
            if self._process and self._process.is_being_swept:
                seconds = min(seconds, _SWEEP_SECONDS)
            elif self._turn.is_next:
                seconds = min(seconds, _NEXT_IN_QUEUE_SECONDS)
            readable = select.select(files, [], [], seconds)[0]
            if output in readable:
                self._log.drain()
            if signals.fileno() in readable:
                signals.clear()
            if readable != [output] or not seconds:
                return

    def _report(self) -> None:
        """Send a beat if one is due. Write the state with each beat, and when anything notable changes."""
        is_due = time.monotonic() - self._beat_at >= _BEAT_SECONDS
        if is_due:
            self._beat_at = time.monotonic()
            if self._process and self._outcome is None:
                liveness = self._process.liveness()
                self._link.send({"kind": "beat", "round": self._round, **self._progress(), **liveness})
            self._uploads.ensure_running()
            self._log_problems()
        # Upload at once after a checkpoint or a restart, so that the stored record does not lag behind.
        milestones = (len(self._restarts), self._events.saved_step if self._worker == 0 else None)
        trouble = (self._outcome, self._suspect, self._recovering_from)
        notable = (milestones, self._process, trouble, self._turn.rank, self._uploads.stored_rank)
        if self._turn.is_waiting and notable == self._written:
            self._state_file.send_heartbeat()
        elif is_due or notable != self._written:
            self.write_state()
            if milestones != self._written_milestones:
                self._uploads.request_upload()
            self._written, self._written_milestones = notable, milestones

    def _handle(self, message: FromCoordinator) -> None:
        if message["kind"] == "start":
            self._start(message["program_port"])
        elif message["kind"] in ("joined", "turn"):
            self._turn.may_reserve = self._worker == 0 or message["kind"] == "turn"
        elif message["kind"] == "verdict":
            self._verdict, self._is_last = message["verdict"], message["is_last"]
            culprit = self._verdict["culprit"]
            event = "preempted" if self._verdict["is_preempted"] else self._verdict["state"]
            self._notify_from_leader(event, verdict.describe(culprit) if culprit else None)
        elif message["kind"] == "suspect":
            self._suspect = message["culprit"]
        elif message["kind"] == "restart":
            self._precautions = message["precautions"]
            self._prepare_restart(message["round"], message["restart"])
        elif message["kind"] == "hang":
            self._end_hang(message["cause"])
        elif message["kind"] == "terminate" and self._process:
            self._process.terminate()
        elif message["kind"] == "kill" and self._process:
            self._process.kill()

    def _check_link(self) -> None:
        """Kill the program if the coordinator is silent, since the others will restart without it."""
        seconds = self._link.silent_seconds
        if seconds > self._limits.absence + self._limits.silence:
            raise LinkLost(f"was silent for {seconds:.0f} s")
        was_cut_off, self._is_cut_off = self._is_cut_off, seconds > self._limits.silence
        if self._is_cut_off and not was_cut_off:
            message = f"its runner was not heard by worker {self._worker} for {seconds:.0f} s."
            self._suspect = verdict.outcome(0, verdict.HUNG, message)
            if self._process and self._outcome is None:
                self._send_outcome(self._suspect)
                self._end_hang(verdict.describe(self._suspect))

    def _end_hang(self, cause: str) -> None:
        if self._process and self._outcome is None:
            self._log.say(f"the run hangs. {cause}")
            self._process.log_stacks()
            self._process.kill()

    def _prepare_restart(self, number: int, restart: RunnerRestart) -> None:
        self._round, self._is_restart_pending, self._suspect = number, True, None
        self._restarts.append(restart)
        self._recovering_from = restart["cause"]
        if self._process:
            self._process.kill()
        self._log.say(f"restart {number}, after step {restart['step']}. {restart['cause'].splitlines()[0]}")
        self._notify_from_leader("recovering", restart["cause"])

    def _make_ready(self) -> None:
        if self._process:
            self._process.heartbeat.close()
        self._process = self._outcome = None
        self._is_restart_pending = self._had_notice = False
        self._events.reset_for_restart()
        self._link.send({"kind": "ready", "round": self._round})

    def _start(self, port: int) -> None:
        link = self._link.socket
        if self._turn.is_waiting:
            self._turn.is_waiting = False
            self._state_file.begin()
        if self._orders["metadata_server"] and not self._round:
            from .cloud_vm import Notices

            self._notices = Notices(self._orders["metadata_server"]).new
        assert self._turn.busy_lock is not None
        locks = self._turn.busy_lock, self._alive_lock
        self._uploads.start()
        coordinator, address = (link.getpeername()[0], port), link.getsockname()[0]
        variables = jobs.variables_for(self._orders, coordinator, address, self._precautions)
        try:
            start = jobs.process_type(self._orders)
            self._process = start(self._orders, variables, self._folder, self._log, self._events, locks)
        except OSError as error:
            message = f"cannot start the program: {error}."
            self._end(verdict.outcome(self._worker, verdict.FAILED, message, signature=message))

    def _end(self, outcome: verdict.Outcome | None) -> None:
        if outcome and self._outcome is None:
            self._outcome = outcome
            if not self._is_restart_pending:
                self._send_outcome(outcome)

    def _progress(self) -> Progress:
        events = self._events
        return {"done_step": events.step, "saved_step": events.saved_step, "has_stepped": events.has_stepped}

    def _send_outcome(self, outcome: verdict.Outcome) -> None:
        ended = ProcessEnded(
            kind="ended", round=self._round, outcome=outcome, had_notice=self._had_notice, **self._progress()
        )
        self._link.send(ended)

    def _notify_from_leader(self, event: str, cause: str | None) -> None:
        if self._worker == 0 and (self._process or self._round or self._outcome):
            self._notify(event, cause)

    def _notify(self, event: str, cause: str | None) -> None:
        self._notifier.tell(event, self._events.step, len(self._restarts), cause)

    def _finish(self, ended: verdict.Verdict) -> None:
        self._events.read(to_the_end=True)
        self.write_state()  # before the log, which could fill the disk
        self._log.drain()
        self._turn.leave_queue()
        # The last run keeps its worker, so that nothing is written there between the copy and the deletion.
        if not self._is_last and (self._process is None or self._process.sweep()):
            self._turn.release(ended)
        self._uploads.ask_to_finish(is_waiting=self._turn.is_waiting)
        self._wait_for_helpers()
        if not self._is_last:
            self._turn.release(ended)
        if self._is_last or (self._orders["rescue"] and ended["state"] == "succeeded"):
            from .leaving import copy_outputs

            problem = copy_outputs(self._orders, self._log, self._while_copying, of_all_runs=self._is_last)
            self._link.send({"kind": "copied", "problem": problem})
        self._link.socket.close()

    def _while_copying(self) -> None:
        self._state_file.send_heartbeat()
        with contextlib.suppress(LinkLost):
            self._link.receive()
        if self._stop_requests.take():
            raise Refusal("The copy was stopped.")

    def _wait_for_helpers(self) -> None:
        deadline, touched = time.monotonic() + 2 * hooks.LONGEST_SECONDS, time.monotonic()
        while time.monotonic() < deadline and not (
            self._notifier.is_idle
            and self._uploads.have_finished()
            and (self._process is None or self._process.sweep())
        ):
            time.sleep(0.02)
            self._log.drain()
            if time.monotonic() - touched > 1:
                touched = time.monotonic()
                self.write_state()
        self._log_problems()
        self._events.read()
        self.write_state()

    def _log_problems(self) -> None:
        self._log.drain()
        while self._notifier.problems:
            self._log.say(f"warning: {self._notifier.problems.pop(0)}")


def _answer(message: Mapping[str, object]) -> None:
    """Reply to the agent and close its pipe, so that nothing ties this process to the SSH session."""
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(message).encode() + b"\n")
    os.dup2(2, 1)


def main() -> None:
    runner_input: RunnerInput = json.load(sys.stdin)
    orders = runner_input["orders"]
    process_tree.adopt_orphans()
    host, port, coordinator = orders["host"], orders["port"], None
    turn = Turn(orders, runner_input["busy_lock"], Path.cwd())
    try:
        if orders["worker"] == 0:
            members = Members(host, orders["workers"], orders["token"], orders["attempt"])
            host, port = members.host, members.port
            coordinator = Coordinator(members, orders, turn.is_last)
            coordinating = threading.Thread(target=coordinator.run, daemon=True)
            coordinating.start()
        link = Link[FromRunner, FromCoordinator](socket.create_connection((host, port), _CONNECT_SECONDS))
    except OSError as error:
        action = "listen at" if orders["worker"] == 0 else "reach worker 0 at"
        _answer({"error": f"cannot {action} {host}: {error.strerror or error}.", "hint": _ADDRESS_HINT})
        return
    link.send(Hello(kind="hello", worker=orders["worker"], token=orders["token"], attempt=orders["attempt"]))
    runner = Runner(orders, link, turn, runner_input["alive_lock"])
    runner.write_state()
    _answer({"host": host, "port": port})
    runner.run()
    if coordinator:
        while coordinating.is_alive():
            coordinating.join(_BEAT_SECONDS)
            runner.write_state()
        runner.leave_pod(coordinator.copies)
