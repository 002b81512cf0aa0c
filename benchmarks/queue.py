"""How long the pod idles between two queued runs: `.venv/bin/python -m benchmarks queue`."""

import contextlib
import itertools
import statistics
import subprocess
import time
from collections.abc import Callable

import psutil

from benchmarks.bench import bench
from benchmarks.table import Section, record
from tests.support.cli import is_alive, processes_under
from tests.support.corpus import write_small_recipe

WORKERS, RUNS = 2, 8
_POLL_SECONDS = 0.02


def gaps_between(find: Callable[[], dict[int, str]], copies: int) -> list[float]:
    """From one run's last exit to the next one's last start. `find` gives each process's run, by its pid."""
    runs, starts, exits = {}, {}, {}
    while len(exits) < RUNS * copies:
        live = [pid for pid in runs if pid not in exits]
        if len(live) < copies:  # Looking costs more than asking after a known process.
            for pid, run in find().items():
                runs[pid] = run
                starts.setdefault(pid, time.monotonic())
        exits |= {pid: time.monotonic() for pid in live if not is_alive(pid)}
        time.sleep(_POLL_SECONDS)
    order = dict.fromkeys(runs.values())
    spans = [
        [max(times[pid] for pid in runs if runs[pid] == run) for times in (starts, exits)] for run in order
    ]
    return [after[0] - before[1] for before, after in itertools.pairwise(spans)]


def named_by(processes: list[psutil.Process], first_words: list[str], word: str) -> dict[int, str]:
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (line := process.cmdline())[1 : 1 + len(first_words)] == first_words:
                found[process.pid] = next(each for each in line if each.startswith(word))
    return found


if __name__ == "__main__":
    with bench() as podctl:
        recipe, pod = write_small_recipe(podctl.folder), f"--pod=local:{WORKERS}"
        podctl("sweep", recipe, pod, "--name=trial", f"--seeds={RUNS}", "--detach")
        ours = gaps_between(
            lambda: named_by(processes_under(podctl.folder), ["-m", "trainer"], "--name="), WORKERS
        )
        podctl("watch", "trial")
        podctl("pod", "rm", f"local:{WORKERS}", "--yes")
    with subprocess.Popen(["sh", "-c", f"for n in $(seq {RUNS}); do sleep 1 0.$n; done; :"]) as loop:
        theirs = gaps_between(lambda: named_by(psutil.Process(loop.pid).children(), ["1"], "0."), 1)
    print(
        f"Gaps, in seconds: {', '.join(f'{gap:.2f}' for gap in ours)}; median {statistics.median(ours):.2f}"
    )
    record(
        Section.LAUNCH,
        f"Longest of {RUNS - 1} gaps between queued runs",
        "Shell `for` loop",
        max(ours),
        max(theirs),
        "s",
        as_difference=True,
    )
