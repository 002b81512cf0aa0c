"""Answers the control node's calls on standard input and output, for as long as the SSH session lasts.

Each message is a line of JSON, followed by `size` bytes if it names a size.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from typing import Any, Callable

from . import attempts, environment, probe, store
from .errors import Refusal

_HEARTBEAT_SECONDS = 1


class _Output:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.is_busy = False

    def send(self, message: dict[str, Any], payload: bytes = b"") -> None:
        with self._lock:
            sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + payload)
            sys.stdout.buffer.flush()

    def report(self, text: str) -> None:
        self.send({"progress": text})

    def beat(self) -> None:
        """Lets the control node tell a slow call from a dead link."""
        with contextlib.suppress(OSError):
            while True:
                time.sleep(_HEARTBEAT_SECONDS)
                if self.is_busy:
                    self.send({})
        # The control node is gone. Break off the call, which may be an install, and so free the worker.
        os.kill(os.getpid(), signal.SIGHUP)


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def serve() -> None:
    output, reservation = _Output(), attempts.Reservation()
    calls: dict[str, Callable[..., Any]] = {
        "describe": probe.describe,
        "has_match": probe.has_match,
        "has_checkpoints": probe.has_checkpoints,
        "leave_marker": probe.leave_marker,
        "sees_marker": probe.sees_marker,
        "remove_marker": probe.remove_marker,
        "set_variables": _set_variables,
        "missing_blobs": store.missing_blobs,
        "receive_blobs": store.Receiver().receive,
        "assemble": store.assemble,
        "find_environment": environment.find,
        "build_environment": functools.partial(environment.build, report=output.report),
        "reserve": reservation.reserve,
        "arm": reservation.arm,
        "inspect": attempts.inspect,
        "request_stop": attempts.request_stop,
        "discard": attempts.discard,
        "read": attempts.read,
    }
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
    threading.Thread(target=output.beat, daemon=True).start()
    for line in sys.stdin.buffer:
        output.is_busy = True
        request = json.loads(line)
        arguments = request["arguments"]
        if "size" in request:
            arguments["payload"] = sys.stdin.buffer.read(request["size"])
        try:
            result = calls[request["call"]](**arguments)
        except Refusal as refusal:
            output.send({"error": refusal.message, "hint": refusal.hint})
        except OSError as error:
            output.send({"error": f"{error}.", "hint": "Check the space and permissions there."})
        else:
            if isinstance(result, bytes):
                output.send({"size": len(result)}, result)
            else:
                output.send({"result": result})
        output.is_busy = False
