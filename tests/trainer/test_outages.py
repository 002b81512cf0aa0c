"""An outage of the checkpoints' bucket is waited out, and never taken for damage or for a wrong request."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from podctl.remote.worker.coordination.coordinator import Restarts
from podctl.remote.worker.runner.diagnosis import Exit, diagnose
from tests.support.buckets import BUCKET, Buckets
from tests.support.web import as_json

pytestmark = pytest.mark.slow

UNAVAILABLE = as_json({"error": {"code": 503, "message": "Service unavailable."}}, 503)
# The clients' own retries end at once, as they would in an outage that outlasts them.
IMPATIENT_TRAINER = """
import runpy, sys
import gcsfs.retry
from trainer.spec import faults
from trainer.spec.storage import store
gcsfs.retry.is_retriable = lambda fault: False
store._RETRY_SECONDS = 0
faults._FIRST_PAUSE = faults._LONGEST_PAUSE = 0.002
faults.RETRY_SECONDS = float(sys.argv.pop(1))
runpy.run_module("trainer", run_name="__main__")
"""


def train(recipe, store, *options, patience=900):
    """Returns the exit status and the events."""
    events = recipe.parent / "events.jsonl"
    events.unlink(missing_ok=True)
    command = [sys.executable, "-c", IMPATIENT_TRAINER, str(patience), recipe, "--events", events, *options]
    command += ["--set", f"checkpoint={{dir: 'gs://{BUCKET}/runs', every: 2, keep: 2}}"]
    variables = {"STORAGE_EMULATOR_HOST": store.url, "PODCTL_RUNNER": str(recipe.parent)}
    status = subprocess.run(command, cwd=recipe.parent, env=os.environ | variables).returncode
    return status, [json.loads(line) for line in events.read_text().splitlines()]


def failing_once_each():
    """Every kind of request fails the first time. TensorStore is spared, since it waits by itself."""
    seen = set()

    def fault(request):
        key = request.command, request.path
        if key not in seen and "tensorstore" not in request.headers.get("User-Agent", "").lower():
            seen.add(key)
            return UNAVAILABLE
        return None

    return fault


def saved_steps(store):
    marks = (Path(name) for name in store.objects if name.endswith("/commit_success.txt"))
    return sorted({mark.parts[2] for mark in marks})


@pytest.mark.long
def test_a_503_at_any_request_is_waited_out_and_an_endless_outage_is_no_verdict(recipe):
    with Buckets() as store:
        store.fault = failing_once_each()
        status, events = train(recipe, store, "--set", "train.steps=6")
        assert (status, saved_steps(store)) == (0, ["4", "6"])
        assert "retry" in {event["event"] for event in events}  # by which the runner knows that it is no hang
        assert not [event for event in events if event["event"] == "warning"]

        resume = "--resume", "--set", "train.steps=8"
        store.fault = lambda request: UNAVAILABLE if "6%2Fdata%2Fmetadata" in request.path else None
        status, events = train(recipe, store, *resume, patience=0.2)
        assert (status, saved_steps(store)) == (1, ["4", "6"])
        assert "damaged" not in json.dumps(events)
        outcome = diagnose(
            0, Exit(status, set(), {"error": events[-1]}, [], recipe.parent, signal.SIGTERM.name)
        )
        restarts = Restarts(budget=50, spent=0)
        assert [restarts.reason_to_give_up(outcome, 6, is_free=False) for _ in range(5)] == [None] * 5

        store.fault = failing_once_each()
        status, events = train(recipe, store, *resume, "--set", "export=true")
        assert (status, saved_steps(store)) == (0, ["6", "8"])
        assert [event["step"] for event in events if event["event"] == "step"] == [7, 8]
