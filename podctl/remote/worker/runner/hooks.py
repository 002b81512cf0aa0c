"""Send a run's notifications to `--webhook` and `--notify`. The control node uses this too."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from typing import Any, Mapping, TypedDict

from ..protocol.errors import TRANSIENT_STATUSES
from ..protocol.orders import AttemptOrders
from ..system.process_tree import shell, spawn_helper

_VERBS = {
    "recovering": "is recovering",
    "preempted": "was preempted",
    "undeleted": "kept its pod",
    "login_expired": "lost its watcher's Google login",
}
_TRIES = 3
_POST_SECONDS = 5
_COMMAND_SECONDS = 20
LONGEST_SECONDS = _TRIES * (_POST_SECONDS + 1) + _COMMAND_SECONDS


class Notification(TypedDict):
    """`--webhook URL` receives this object in a POST, and `--notify LINE` on its standard input.

    The `--notify` command also gets `$PODCTL_EVENT`, `$PODCTL_RUN` and `$PODCTL_TEXT`, and is ended after
    20 s. It runs on worker 0 or, for a fault that a watcher handles, on the watcher's machine.
    """

    event: str
    """`succeeded`, `failed`, `stopped`, `preempted`, `recovering`, `recovered`, `undeleted` (`--on-finish
    delete` left the pod running) or `login_expired` (the watcher lost its Google login)."""
    run: str
    """The run's name."""
    pod: str
    """The pod's name."""
    step: int
    """The last finished step."""
    restarts: int
    """The number of automatic restarts so far."""
    cause: str | None
    """What went wrong, such as `worker 3: was killed by SIGKILL.` Null if nothing did."""
    text: str
    """The event as a message for people. Slack shows this field."""


def notification(event: str, run: str, pod: str, step: int, restarts: int, cause: str | None) -> Notification:
    verb = _VERBS.get(event, event)
    text = f"{run} on {pod} {verb} at step {step}. {cause or ''}".strip()
    return Notification(event=event, run=run, pod=pod, step=step, restarts=restarts, cause=cause, text=text)


def run_hooks(webhook: str | None, command: str | None, facts: Notification) -> list[str]:
    """Run both hooks and return their errors, which never include the webhook's secret URL."""
    body = json.dumps(facts).encode()
    problems = _post(webhook, body) if webhook else None, _run(command, body, facts) if command else None
    return [problem for problem in problems if problem]


def _post(address: str, body: bytes) -> str | None:
    import http.client
    import urllib.error
    import urllib.request

    for tries in range(_TRIES):
        time.sleep(tries)
        try:
            request = urllib.request.Request(
                address, body, {"Content-Type": "application/json", "User-Agent": "podctl"}
            )
            urllib.request.urlopen(request, timeout=_POST_SECONDS).close()
        except urllib.error.HTTPError as error:
            problem = f"the webhook answered {error.code}."
            if error.code not in TRANSIENT_STATUSES:
                break
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem = f"the webhook cannot be reached ({type(getattr(error, 'reason', error)).__name__})."
        else:
            return None
    return problem


def _run(command: str, body: bytes, facts: Mapping[str, Any]) -> str | None:
    variables = {f"PODCTL_{name.upper()}": facts[name].replace("\0", "") for name in ("event", "run", "text")}
    try:
        process = spawn_helper(
            [*shell(), command],
            cwd=os.path.expanduser("~"),
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return f"the --notify command cannot start: {error}."
    try:
        process.communicate(body + b"\n", _COMMAND_SECONDS)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"the --notify command was ended after {_COMMAND_SECONDS} s."
    return f"the --notify command exited with status {process.returncode}." if process.returncode else None


class Notifier:
    """Passes a run's notifications to its hooks in order, from a thread, so that the runner never waits."""

    def __init__(self, orders: AttemptOrders) -> None:
        self._orders = orders
        self._waiting: queue.Queue[Notification] = queue.Queue()
        self._thread: threading.Thread | None = None
        self.problems: list[str] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting.unfinished_tasks

    def tell(self, event: str, step: int, restarts: int, cause: str | None) -> None:
        orders = self._orders
        if orders["webhook"] or orders["notify"]:
            restarts += orders["earlier"]["restarts"]
            self._waiting.put(notification(event, orders["run"], orders["pod"], step, restarts, cause))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            self.problems += run_hooks(self._orders["webhook"], self._orders["notify"], self._waiting.get())
            self._waiting.task_done()
