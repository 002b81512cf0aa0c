"""Read a run's logs across all its attempts from the control node's copies, and pick out their errors."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from podctl.pods.pod import Pod
from podctl.remote.worker.runner.jobs import STACKS_HEADING
from podctl.remote.worker.runner.log import PREFIX
from podctl.runs.records.record import LOG, Attempt, Run, copy_of, latest_run_on
from trainer.spec.errors import RequestError

LONGEST_LINE = _READ_BYTES = 1 << 20
_TRACEBACK = "Traceback (most recent call last):"
_LINK = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_STACKS = re.compile(rf"{PREFIX}{STACKS_HEADING}|Fatal Python error")
_IN_STACKS = re.compile(r"\s|$|(Current thread|Thread) 0x|Stack \(most recent|Extension modules")
# This matches errors of the trainer, the runner and C++ libraries (`F0102 03:04:05.678 99 file.cc:1] …`).
_ONE_LINE = re.compile(rf"(?i:error|warning): |{PREFIX}(?!{STACKS_HEADING})|[EF]\d{{4}} \d")
_VARYING = re.compile(r"0x[0-9a-f]+|^[EF]\d{4} \S+ +\d+|\d+(\.\d+){3}(:\d+)?|worker-\d+|attempt-\d+")
_FOLDER = re.compile(r'File "[^"]*/([^/"]+/[^/"]+)"')  # Workers' homes may differ.
_MAX_LINES = 400


class LogReader:
    """Returns each part of a log only once, however often it is called."""

    def __init__(self, workers: Collection[int], first_attempt: int = 1) -> None:
        self.workers, self._first_attempt = workers, first_attempt
        # For each attempt and worker, this holds the offset and whether the last line is unfinished.
        self._places: dict[tuple[int, int], tuple[int, bool]] = {}

    def new_output(self, run: Run, *, is_last_call: bool) -> Iterator[tuple[int, bytes]]:
        """Yield new output by worker. An unfinished last line gets a newline if its log cannot grow."""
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
                yield (f"\n{gap}" if is_line_open else gap).encode()
            offset, is_line_open = start + len(data), not data.endswith(b"\n")
            yield data
        if is_line_open and not may_grow:
            yield b"\n"
            is_line_open = False
        self._places[key] = offset, is_line_open


def log_folders(pod: Pod, run: Run | None) -> dict[int, str]:
    """Return the latest attempt's folder on each worker. `run` defaults to the pod's latest run."""
    run = run or latest_run_on(pod.ref)
    if not run.latest.is_on(pod.ref):
        project = f" in the project {run.latest.project}" if run.latest.project else ""
        raise RequestError(f"{run.name} last ran on {run.latest.pod}{project}, and not on this {pod.name}.")
    return {index: run.remote_folder(run.latest, index) for index in range(pod.size)}


@dataclass
class ErrorGroup:
    lines: list[str]
    workers: list[int] = field(default_factory=list)  # one entry for each occurrence


def fold_errors(lines: Iterable[tuple[int, str]]) -> list[ErrorGroup]:
    """Group equal errors, in the order of their first appearance."""
    groups: dict[str, ErrorGroup] = {}
    for worker, block in _blocks(lines):
        while not block[-1].strip():
            block.pop()
        key = "\n".join(_VARYING.sub("", _FOLDER.sub(r"\1", line)) for line in block)
        groups.setdefault(key, ErrorGroup(block)).workers.append(worker)
    return list(groups.values())


def _blocks(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    owner, block = -1, list[str]()
    for worker, line in lines:
        if block and worker == owner and _continues(block, line):
            block[_MAX_LINES:] = []
            block.append(line)
            continue
        if block:
            yield owner, block
        is_start = line.endswith(_TRACEBACK) or _STACKS.match(line) or _ONE_LINE.match(line)
        owner, block = worker, [line] if is_start else []
    if block:
        yield owner, block


def _continues(block: list[str], line: str) -> bool:
    if _STACKS.match(block[0]):
        return bool(_IN_STACKS.match(line))
    if not block[0].endswith(_TRACEBACK):
        return line.startswith(" ")
    last = next(earlier for earlier in reversed(block) if earlier.strip())
    if line.endswith(_TRACEBACK):
        return bool(_LINK.match(last))
    # The first line that is not indented names the exception. Only a chained one follows that.
    is_open = last.startswith(" ") or last.endswith(_TRACEBACK)
    return (is_open and not line.startswith(PREFIX)) or not line.strip() or bool(_LINK.match(line))
