"""Copy the workers' logs and events to this machine, so that they outlive the pod."""

from collections.abc import Iterable

from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet, Outcomes
from podctl.remote.worker.protocol import calls
from podctl.runs.monitor.watcher import Watcher
from podctl.runs.records.archive_marks import is_archived
from podctl.runs.records.copies import EVENTS, LOG, copy_of
from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.snapshot import Snapshot, final_snapshot, furthest_worker
from podctl.runs.supervisor import recording
from trainer.spec.errors import UserError

_OFFSET_BYTES = 8


class Archive:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._sought: set[tuple[int, int]] = set()  # an earlier attempt, and the latest at the time

    def refresh(self, name: str, workers: Iterable[int]) -> str | None:
        """Update the copies of one file, or of all once the attempt has ended. Returns any problem."""
        run = self._watcher.run
        for attempt in run.attempts[:-1]:
            self._complete_earlier(run, attempt)
        if final := final_snapshot(run, run.latest):
            return self.complete(final)
        return self._copy(name, [worker for worker in workers if worker < run.latest.workers])

    def complete(self, final: Snapshot) -> str | None:
        """Of the latest attempt, which has ended. Returns any problem."""
        run = self._watcher.run
        if is_archived(copies := run.local_folder(run.latest)) or not final.workers:
            return None
        problems = [self._copy(LOG, range(run.latest.workers)), self._copy(EVENTS, [furthest_worker(final)])]
        if not any(problems):
            with recording.unless_disk_is_full():
                recording.mark_archived(copies)
        return next(filter(None, problems), None)

    def _complete_earlier(self, run: Run, attempt: Attempt) -> None:
        copies, key = run.local_folder(attempt), (attempt.number, run.latest.number)

        def copy_all(folder: RunFolder) -> None:
            for name in (LOG, EVENTS):
                _copy_from_folder(run, attempt, folder, name, range(attempt.workers))
            recording.mark_archived(copies)

        if key not in self._sought and not is_archived(copies):
            self._watcher.from_folder(copy_all)
        self._sought.add(key)

    def _copy(self, name: str, workers: Iterable[int]) -> str | None:
        watcher, run, missed = self._watcher, self._watcher.run, list(workers)
        try:
            outcomes = _copy_from_workers(run, watcher.connections.fleet(), name, missed)
            missed, problem = list(outcomes.errors), outcomes.describe_errors()
        except UserError as error:
            problem = error.message
        except OSError as error:
            problem = f"they cannot be copied to this machine: {error}."

        def copy(folder: RunFolder) -> bool:
            _copy_from_folder(run, run.latest, folder, name, missed)
            return any(state.get("verdict") for state in folder.states(run.latest).values())

        return None if not missed or watcher.from_folder(copy) else problem


def _copy_from_workers(run: Run, fleet: Fleet, name: str, workers: Iterable[int]) -> Outcomes[None]:
    def copy(agent: Agent) -> None:
        remote = run.remote_folder(run.latest, agent.worker.index)
        file = copy_of(run, run.latest, agent.worker.index, name)
        offset = file.end()
        while len(reply := agent.call(calls.read, attempt=remote, name=name, offset=offset)) > _OFFSET_BYTES:
            offset, data = int.from_bytes(reply[:_OFFSET_BYTES]), reply[_OFFSET_BYTES:]
            file.write(offset, data)
            offset += len(data)

    run.local_folder(run.latest).mkdir(exist_ok=True)
    return fleet.each(copy, workers)


def _copy_from_folder(
    run: Run, attempt: Attempt, folder: RunFolder, name: str, workers: Iterable[int]
) -> None:
    """It has the end of each log, and the events of worker 0."""
    run.local_folder(attempt).mkdir(exist_ok=True)
    chosen = workers if name == LOG else [0]
    folder.copy(attempt, name, {worker: copy_of(run, attempt, worker, name) for worker in chosen})
