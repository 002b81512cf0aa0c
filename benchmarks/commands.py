"""Times commands over connections that are already open: `.venv/bin/python -m benchmarks commands`.

It needs pdsh and rsync, and uses the workers of `fanout.py`. podctl reuses its pooled connections, and the
peers use OpenSSH's ControlMaster. `status`, and the `exec` beside it, are timed while a run is going.

At 64 workers, a little over half of a repeated `exec`'s CPU time is in the servers and in the process that
holds the connections. The rest is the command itself, and nearly all of that is imports: half for pydantic,
which Typer loads to parse any option, and a sixth for Typer. This cost is the same for any pod, so the ratio
improves with more workers.
"""

import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

from benchmarks.fanout import OUR_KEY_EXCHANGE, Bench, pod_of, set_up, write_source
from benchmarks.table import Section, in_turns, record, seconds_for

ROUNDS = 9
# With plain help, as podctl has. Rich's takes longer.
EMPTY_PROGRAM = "import typer; app = typer.Typer(rich_markup_mode=None); app.command()(lambda: None); app()"


def timed(action, *arguments):
    return functools.partial(seconds_for, action, *arguments)


def help_text() -> None:
    def run(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments, "--help"], check=True, capture_output=True)

    seconds = in_turns({"podctl": timed(run, "-m", "podctl"), "empty": timed(run, "-c", EMPTY_PROGRAM)}, 21)
    record(Section.COMMANDS, "`--help`", "Empty Typer program", seconds["podctl"], seconds["empty"], "s")


@contextlib.contextmanager
def control_masters(bench: Bench) -> Iterator[str]:
    """The ssh options for connections that stay open."""
    with tempfile.TemporaryDirectory() as sockets:
        try:
            yield f"{OUR_KEY_EXCHANGE} -o ControlMaster=auto -o ControlPersist=600 -S {sockets}/%h"
        finally:
            for address in bench.addresses:
                leave = ["ssh", "-F", "/dev/null", "-S", f"{sockets}/{address}", "-O", "exit", address]
                subprocess.run(leave, capture_output=True, check=True)


def compare(
    what: str, peer: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int = ROUNDS
) -> None:
    """The first turn opens the connections, and does not count."""
    contenders = {"ours": ours, "theirs": theirs}
    in_turns(contenders, 1)
    record(Section.COMMANDS, what, peer, *in_turns(contenders, rounds).values(), "s")


def repeated(bench: Bench, has_status: bool) -> None:
    size, run_true = f"{bench.count} workers", timed(bench.ours, "exec", "--", "true")
    with control_masters(bench) as shared:
        pdsh = timed(bench.pdsh, shared.replace("%", "%%"))
        compare(f"Repeated `exec`, {size}", "pdsh, ControlMaster", run_true, pdsh)
        source = write_source(bench.podctl.folder / "source")
        push, rsync = timed(bench.ours, "push", source, "copy"), timed(bench.rsync, source, shared, "theirs")
        compare(f"Repeated `push`, {size}", "rsync, ControlMaster", push, rsync, rounds=5)
        bench.check_copies()
    if has_status:
        bench.ours("launch", "--name", "job", "--detach", "--", "sleep", "600")
        try:
            compare(f"`status`, {size}", "Repeated `exec`", timed(bench.podctl, "status", "job"), run_true)
        finally:
            bench.podctl("stop", "job", "--force")


if __name__ == "__main__":
    set_up()
    help_text()
    for count in map(int, sys.argv[1:] or (64, 256)):
        with pod_of(count) as made:
            repeated(made, has_status=count == 64)
