"""Times podctl and a peer in turns, and writes each comparison as a row of benchmarks/README.md."""

import enum
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

PAGE = Path(__file__).with_name("README.md")
HEADER = "| What | Peer | podctl | Peer's figure | Ratio | Better | Machine |\n" + "|---" * 7 + "|\n"


class Section(enum.StrEnum):
    """The headings of the page that have a table of comparisons."""

    TRAINING = "Training"
    GENERATION = "Generation and evaluation"
    INPUT = "Input"
    COMMANDS = "Commands on many workers"
    LAUNCH = "Launch and recovery"
    MUON = "Muon"
    MEMORY = "Memory and traffic on a pod"


def seconds_for(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """Returns each contender's figure in each round. They alternate, because a machine's speed drifts."""
    results = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: np.array([result[name] for result in results]) for name in contenders}


def record(
    section: Section,
    what: str,
    peer: str,
    ours: ArrayLike,
    theirs: ArrayLike,
    unit: str,
    *,
    as_difference: bool = False,
) -> None:
    """Prints a comparison, and replaces or adds its row in the section's table.

    Each side is one figure, or one for each round. More is better for a rate, whose unit ends in `/s`, and
    for a utilization in `%`. Less is better for all else. `as_difference` suits a fixed overhead, whose
    ratio would only reflect the length of the job.
    """
    figures = (_figure(float(np.median(side)), unit) for side in (ours, theirs))
    comparison = _difference(ours, theirs, unit) if as_difference else _ratio(ours, theirs)
    row = f"| {' | '.join([what, peer, *figures, comparison, _better(ours, theirs, unit), _machine()])} |\n"
    print(row, end="", flush=True)

    page = PAGE.read_text()
    table = re.search(rf"^## {section}\n(?:(?!## ).*\n)*?{re.escape(HEADER)}((?:\|.*\n)*)", page, re.M)
    if not table:
        raise LookupError(f"{PAGE} has no table of comparisons under '## {section}'.")
    rows = [row if old.startswith(f"| {what} | {peer} |") else old for old in table[1].splitlines(True)]
    if row not in rows:
        rows.append(row)
    PAGE.write_text(page[: table.start(1)] + "".join(rows) + page[table.end(1) :])


def _figure(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _ratio(ours: ArrayLike, theirs: ArrayLike) -> str:
    ratios = np.divide(ours, theirs)
    median = np.median(ratios)
    digits = 4 if f"{median:.3g}" == "1" else 3  # A bare 1 would hide which side is ahead.
    return f"{median:.{digits}g}{_range(ratios, '.3g')}"


def _difference(ours: ArrayLike, theirs: ArrayLike, unit: str) -> str:
    differences = np.subtract(ours, theirs)
    return f"{np.median(differences):+.2f} {unit}{_range(differences, '+.2f')}"


def _range(by_round: np.ndarray, form: str) -> str:
    return f" ({by_round.min():{form}} to {by_round.max():{form}})" if by_round.size > 1 else ""


def _better(ours: ArrayLike, theirs: ArrayLike, unit: str) -> str:
    """Names the side that won every round."""
    lead = np.subtract(ours, theirs) if unit.endswith(("/s", "%")) else np.subtract(theirs, ours)
    return "podctl" if np.all(lead > 0) else "**peer**" if np.all(lead < 0) else "tie"


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = re.sub(r"\(R\)|\(TM\)|Intel|AMD|Processor|CPU|@", "", model[1]) if model else os.uname().machine
    return " ".join([f"{os.cpu_count()}x", *name.split()])
