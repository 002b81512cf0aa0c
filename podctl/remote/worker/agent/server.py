"""Answers the control node's calls on standard input and output, for as long as the SSH session lasts.

Each message is a line of JSON, followed by `size` bytes if it names a size.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any, Callable

from ..protocol import calls
from ..protocol.errors import Refusal

_HEARTBEAT_SECONDS = 1

# The calls of `protocol/calls.py`, by the module that implements them. Each is imported when it is first
# called: importing all would take longer than an unchanged push.
_CALLS: dict[str, tuple[Callable[..., Any], ...]] = {
    "preflight": (
        calls.describe,
        calls.tpu_worker_in_metadata,
        calls.has_match,
        calls.has_checkpoints,
        *(calls.leave_marker, calls.sees_marker, calls.remove_marker),
    ),
    "transfers": (
        *(calls.is_folder, calls.open_mirror, calls.plan_mirror, calls.receive_chunk, calls.finish_mirror),
        *(calls.offer_files, calls.offer_written, calls.select_files, calls.send_chunk),
    ),
    "environment": (calls.set_variables, calls.find_environment, calls.output_of),
    "installing": (calls.build_environment, calls.build_user_environment, calls.set_up),
    "attempts": (
        *(calls.reserve, calls.reserved_by, calls.start_runner, calls.discard_runner, calls.inspect),
        *(calls.request_stop, calls.evict, calls.request_profile, calls.forget_profile),
        *(calls.read, calls.log_command),
    ),
    "queueing": (calls.list_queue, calls.move_in_queue),
    "housekeeping": (
        calls.remove_run,
        calls.remove_unused,
        calls.list_files,
        calls.claimed_by,
        calls.remove_files,
    ),
    "health": (calls.examine, calls.spare_endpoint, calls.clock, calls.reach),
    "tpu_holders": (calls.examine_tpu, calls.clear_tpu_lock, calls.free_accelerator),
}
_MODULE_OF = {call.__name__: module for module, declared in _CALLS.items() for call in declared}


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


def implementation_of(call: str) -> Callable[..., Any]:
    return getattr(__import__(_MODULE_OF[call], globals(), level=1), call)


def serve() -> None:
    output = _Output()
    os.chdir(os.path.expanduser("~"))  # A login script may have gone elsewhere.
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
    threading.Thread(target=output.beat, daemon=True).start()
    for line in sys.stdin.buffer:
        output.is_busy = True
        request = json.loads(line)
        arguments = request["arguments"]
        if "size" in request:
            arguments["payload"] = sys.stdin.buffer.read(request["size"])
            if len(arguments["payload"]) < request["size"]:
                return
        if request.get("reports"):
            arguments["report"] = output.report
        try:
            result = implementation_of(request["call"])(**arguments)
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
