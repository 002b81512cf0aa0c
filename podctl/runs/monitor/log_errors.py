"""Pick the errors out of logs, and fold those that are the same."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from podctl.remote.worker.runner.jobs import STACKS_HEADING
from podctl.remote.worker.runner.log import PREFIX

_TRACEBACK = "Traceback (most recent call last):"
_LINK = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_STACKS = re.compile(rf"{PREFIX}{STACKS_HEADING}|Fatal Python error")
_IN_STACKS = re.compile(r"\s|$|(Current thread|Thread) 0x|Stack \(most recent|Extension modules")
# The trainer's own, the runner's, and those of C++ libraries, such as `F0102 03:04:05.678 99 file.cc:1] …`.
_ONE_LINE = re.compile(rf"(?i:error|warning): |{PREFIX}(?!{STACKS_HEADING})|[EF]\d{{4}} \d")
_VARYING = re.compile(r"0x[0-9a-f]+|^[EF]\d{4} \S+ +\d+|\d+(\.\d+){3}(:\d+)?|worker-\d+|attempt-\d+")
_FOLDER = re.compile(r'File "[^"]*/([^/"]+/[^/"]+)"')  # Workers' homes may differ.
_MAX_LINES = 400


@dataclass
class Fold:
    lines: list[str]
    workers: list[int] = field(default_factory=list)  # once for each time


def fold_errors(lines: Iterable[tuple[int, str]]) -> list[Fold]:
    """In the order of their first appearance."""
    folds: dict[str, Fold] = {}
    for worker, block in _blocks(lines):
        while not block[-1].strip():
            block.pop()
        key = "\n".join(_VARYING.sub("", _FOLDER.sub(r"\1", line)) for line in block)
        folds.setdefault(key, Fold(block)).workers.append(worker)
    return list(folds.values())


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
