"""The control node's copies of the workers' logs and events."""

from collections.abc import Iterable
from pathlib import Path

from podctl.remote.agent import Agent
from podctl.remote.fleet import Fleet, Outcomes
from podctl.remote.worker.rotating import RotatingFile
from podctl.runs.record import Attempt, Run
from podctl.runs.run_folder import RunFolder

LOG, EVENTS = "log", "events.jsonl"
_OFFSET_BYTES = 8


def copy_path(run: Run, attempt: Attempt, worker: int, name: str) -> Path:
    return run.local_folder(attempt) / f"worker-{worker}.{name}"


def copy_of(run: Run, attempt: Attempt, worker: int, name: str) -> RotatingFile:
    return RotatingFile.named(copy_path(run, attempt, worker, name))


def copy_from_workers(run: Run, fleet: Fleet, name: str, workers: Iterable[int]) -> Outcomes[None]:
    def copy(agent: Agent) -> None:
        remote = run.remote_folder(run.latest, agent.worker.index)
        file = copy_of(run, run.latest, agent.worker.index, name)
        offset = file.end()
        while len(reply := agent.call("read", attempt=remote, name=name, offset=offset)) > _OFFSET_BYTES:
            offset, data = int.from_bytes(reply[:_OFFSET_BYTES]), reply[_OFFSET_BYTES:]
            file.write(offset, data)
            offset += len(data)

    run.local_folder(run.latest).mkdir(exist_ok=True)
    return fleet.each(copy, workers)


def copy_from_folder(
    run: Run, attempt: Attempt, folder: RunFolder, name: str, workers: Iterable[int]
) -> None:
    """It has the end of each log, and the events of worker 0."""
    run.local_folder(attempt).mkdir(exist_ok=True)
    chosen = workers if name == LOG else [0]
    folder.copy(attempt, name, {worker: copy_of(run, attempt, worker, name) for worker in chosen})
