"""Answer the control node's calls on standard input and output, for as long as the SSH session lasts.

Each message is a line of JSON, followed by `size` bytes if it names a size.

Imports are most of what a short command costs a worker. So each module is imported at its first call, and an
unchanged push imports neither `typing`, `pathlib` nor the declarations in `protocol/calls.py`.
"""

from __future__ import annotations

import atexit
import json
import os
import signal
import sys
import threading
import time

from ..protocol.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_HEARTBEAT_SECONDS = 1

# This lists the calls of `protocol/calls.py` by the module that implements them.
_CALLS = {
    "preflight": (
        *("describe", "tpu_worker_in_metadata", "why_it_may_not_delete", "has_match", "has_checkpoints"),
        *("leave_marker", "sees_marker", "remove_marker", "set_variables", "find_environment", "output_of"),
    ),
    "destinations": ("is_folder", "check_mirror"),
    "transfers": (
        *("plan_mirror", "receive_chunk", "finish_mirror", "kept_by_mirror"),
        *("offer_files", "offer_written", "select_files", "send_chunk"),
        *("serve_peers", "fetch_from_peer", "leave_chain"),
    ),
    "installing": ("build_environment", "build_user_environment", "set_up"),
    "attempts": (
        *("reserve", "reserved_by", "start_runner", "discard_runner", "inspect"),
        *("request_stop", "evict", "request_profile", "forget_profile", "read", "log_command"),
        *("list_queue", "move_in_queue"),
    ),
    "housekeeping": (
        *("remove_run", "remove_unused", "list_files", "claimed_by", "remove_files"),
        *("is_on_own_disk", "list_outputs", "rescue_outputs"),
    ),
    "health": ("examine", "spare_endpoint", "clock", "reach"),
    "tpu_holders": ("examine_tpu", "clear_tpu_lock", "free_accelerator"),
}
_MODULE_OF = {call: module for module, declared in _CALLS.items() for call in declared}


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
        """Send heartbeats during a call, so that the control node can tell a slow call from a dead link."""
        try:
            while True:
                time.sleep(_HEARTBEAT_SECONDS)
                if self.is_busy:
                    self.send({})
        except OSError:
            # The control node is gone. Break off the call, which may be an install, and so free the worker.
            os.kill(os.getpid(), signal.SIGHUP)


def implementation_of(call: str) -> Callable[..., Any]:
    return getattr(__import__(_MODULE_OF[call], globals(), level=1), call)


def serve() -> None:
    # This runs after all later handlers, and skips Python's teardown: a tenth of an unchanged push's time.
    atexit.register(os._exit, 0)
    output = _Output()
    os.chdir(os.path.expanduser("~"))  # A login script may have changed the working folder.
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
