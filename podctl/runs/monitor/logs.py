"""A run's logs across all its attempts, from the control node's copies."""

from collections.abc import Collection, Iterator

from podctl.pods.pod import Pod
from podctl.remote.worker.runner.log import PREFIX
from podctl.runs.records.copies import LOG, copy_of
from podctl.runs.records.record import Attempt, Run, latest_run_on
from trainer.spec.errors import RequestError

LONGEST_LINE = _READ_BYTES = 1 << 20


class LogReader:
    """Gives each part of a log once, however often it is asked."""

    def __init__(self, workers: Collection[int], first_attempt: int = 1) -> None:
        self.workers, self._first_attempt = workers, first_attempt
        self._places: dict[tuple[int, int], tuple[int, bool]] = {}  # an offset, and whether a line is open

    def new_output(self, run: Run, *, is_last_call: bool) -> Iterator[tuple[int, bytes]]:
        """A line is left open only where it may yet go on."""
        for attempt in run.attempts[self._first_attempt - 1 :]:
            may_grow = attempt is run.latest and not is_last_call
            for worker in self.workers:
                for data in self._read(run, attempt, worker, may_grow):
                    yield worker, data

    def remaining_lines(self, run: Run) -> Iterator[tuple[int, str]]:
        rest = b""
        for worker, data in self.new_output(run, is_last_call=True):
            *lines, rest = (rest + data).split(b"\n")
            rest = rest[-LONGEST_LINE:]
            for line in lines:
                yield worker, line.decode(errors="replace").rstrip("\r")

    def _read(self, run: Run, attempt: Attempt, worker: int, may_grow: bool) -> Iterator[bytes]:
        log, key = copy_of(run, attempt, worker, LOG), (attempt.number, worker)
        offset, is_line_open = self._places.get(key, (0, False))
        while True:
            start, data = log.read(offset, _READ_BYTES)
            if not data:
                break
            if start > offset:
                gap = f"{PREFIX}{start - offset:,} bytes of this log are no longer kept.\n"
                yield b"\n" * is_line_open + gap.encode()
            offset, is_line_open = start + len(data), not data.endswith(b"\n")
            yield data
        if is_line_open and not may_grow:
            yield b"\n"
            is_line_open = False
        self._places[key] = offset, is_line_open


def log_folders(pod: Pod, run: Run | None) -> dict[int, str]:
    """The attempt's folder on each worker, by default of the pod's latest run."""
    run = run or latest_run_on(pod.ref)
    if not run.latest.is_on(pod.ref):
        project = f" in the project {run.latest.project}" if run.latest.project else ""
        raise RequestError(f"{run.name} last ran on {run.latest.pod}{project}, and not on this {pod.name}.")
    return {index: run.remote_folder(run.latest, index) for index in range(pod.size)}
