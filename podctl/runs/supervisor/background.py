"""`watch --detach`."""

import subprocess
import sys
import time

from podctl.runs.records.presence import watchers_of
from podctl.runs.records.record import Run
from trainer.spec.errors import WorkError

_SECONDS_TO_START = 60


def watch_in_background(run: Run, subject: str, arguments: list[str]) -> str:
    """`run` is the first that it watches. Returns what to tell the user."""
    log_path, before = run.folder / "watch.log", watchers_of(run)
    with log_path.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "podctl", "watch", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + _SECONDS_TO_START
    while not watchers_of(run) - before and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    if process.poll():
        raise WorkError("The watcher has ended at once.", hint=f"See {log_path}.")
    return f"Process {process.pid} watches {subject} while this machine is awake. Its log: {log_path}"
