"""The table of targets in docs/performance.md. Each benchmark writes its own rows."""

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_RULE = "|---|---|---|---|---|---|---|---|\n"


def seconds_for(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """What each returns in each round. They alternate, because a shared machine's speed drifts."""
    found = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: np.array([each[name] for each in found]) for name in contenders}


def record(what: str, peer: str, ours: ArrayLike, theirs: ArrayLike, unit: str, target: str) -> None:
    """Each side is one figure, or one for each round.

    `target` bounds the ratio, as in `≤ 1.5`, or the difference, as in `≤ +1.5`.
    """
    sign, bound = target.split()
    compare, form = (np.subtract, "+.2f") if bound[0] == "+" else (np.divide, ".3g")
    by_round = compare(ours, theirs)
    found = np.median(by_round)
    is_met = found <= float(bound) if sign == "≤" else found >= float(bound)
    result = format(found, form)
    if float(result) == float(bound):  # It would not show on which side it falls.
        result = f"{found:+.4f}".removeprefix("" if bound[0] == "+" else "+")
    if np.size(by_round) > 1:
        result += f" ({by_round.min():{form}} to {by_round.max():{form}})"
    medians = (np.median(ours), np.median(theirs))
    figures = (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}" for value in medians)
    cells = [what, peer, *figures, result, target, "yes" if is_met else "**no**", _machine()]
    row = f"| {' | '.join(cells)} |\n"
    print(row, end="", flush=True)
    before, _, rest = PAGE.read_text().partition(_RULE)
    rows = re.match(r"(\|.*\n)*", rest)[0]
    lines = [row if line.startswith(f"| {what} | {peer} |") else line for line in rows.splitlines(True)]
    PAGE.write_text(before + _RULE + "".join(lines + [row] * (row not in lines)) + rest[len(rows) :])


def _machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} x {name[1] if name else os.uname().machine}"
