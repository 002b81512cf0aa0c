"""The table of targets in docs/performance.md. Each benchmark writes its own rows."""

import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_RULE = "|---|---|---|---|---|---|---|---|\n"


def seconds_for(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of what each returns. They alternate, because a shared machine's speed drifts."""
    found = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in found) for name in contenders}


def record(what: str, peer: str, ours: float, theirs: float, unit: str, target: str) -> None:
    """`target` bounds the ratio, as in `≤ 1.5`, or the difference, as in `≤ +1.5`."""
    sign, bound = target.split()
    found = ours - theirs if bound[0] == "+" else ours / theirs
    is_met = found <= float(bound) if sign == "≤" else found >= float(bound)
    result = f"{found:+.2f}" if bound[0] == "+" else f"{found:.3g}"
    if float(result) == float(bound):  # It would not show on which side it falls.
        result = f"{found:+.3f}".removeprefix("" if bound[0] == "+" else "+")
    figures = (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}" for value in (ours, theirs))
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
