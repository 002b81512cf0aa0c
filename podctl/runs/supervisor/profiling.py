"""Have a live run trace some steps, and fetch the traces."""

import contextlib
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from podctl.remote.agents.agent import Agent
from podctl.remote.transfer.copying import Downloads
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.state import RunnerState
from podctl.runs.jobs.catalog import job_of
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import RequestError, UserError, WorkError

_POLL_SECONDS = 0.3


def capture(supervisor: Supervisor, workers: Sequence[int], steps: int, folder: Path) -> None:
    """Download each worker's trace to `folder/worker-N`, which TensorBoard shows as a separate run."""
    snapshot, run = supervisor.update(), supervisor.run
    job_of(run.latest).check_can_profile(run)
    if snapshot.state != "running":
        raise RequestError(f"{run.key} is not training: its state is {snapshot.state}.")
    name = secrets.token_hex(4)
    folder.mkdir(parents=True, exist_ok=True)

    def trace(agent: Agent, attempt: str) -> None:
        state = agent.call(calls.inspect, attempt=attempt)["state"]
        restarts = len(state.get("restarts", ())) if state else 0
        source = agent.call(calls.request_profile, attempt=attempt, name=name, steps=steps)
        _wait_for_trace(agent, attempt, name, restarts)
        downloads.fetch(agent, agent.call(calls.offer_files, pattern=f"{source}/plugins"), lambda *_: None)

    try:
        with Downloads(folder) as downloads:
            supervisor.ask_workers(trace, workers).require_all()
    finally:
        with contextlib.suppress(UserError):
            supervisor.ask_workers(
                lambda agent, attempt: agent.call(calls.forget_profile, attempt=attempt, name=name), workers
            )


def _wait_for_trace(agent: Agent, attempt: str, name: str, restarts: int) -> None:
    while True:
        report = agent.call(calls.inspect, attempt=attempt)
        state: RunnerState = report["state"] or {"restarts": []}
        if (event := state.get("latest", {}).get("profile", {})).get("name") == name:
            if event["problem"]:
                raise WorkError(f"JAX could not trace: {event['problem']}")
            return
        if "restarts" not in state:
            raise WorkError(
                "an earlier podctl started it.", hint="Stop the run and resume it, then try again."
            )
        if not report["alive"] or len(state["restarts"]) > restarts:
            raise WorkError("the run ended or restarted before the trace was done.")
        time.sleep(_POLL_SECONDS)
