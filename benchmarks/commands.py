"""Commands that are typed again and again. `python -m benchmarks commands` needs pdsh and rsync."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.fanout import OUR_KEY_EXCHANGE, Bench, pod_of, set_up, target, write_source
from benchmarks.table import in_turns, record, seconds_for

ROUNDS = 9
# With plain help, as podctl has. Rich's takes longer.
EMPTY_PROGRAM = "import typer; app = typer.Typer(rich_markup_mode=None); app.command()(lambda: None); app()"


def timed(action, *arguments):
    return functools.partial(seconds_for, action, *arguments)


def help_text() -> None:
    def run(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments, "--help"], check=True, capture_output=True)

    seconds = in_turns({"podctl": timed(run, "-m", "podctl"), "empty": timed(run, "-c", EMPTY_PROGRAM)}, 21)
    record("`--help`", "An empty Typer program", seconds["podctl"], seconds["empty"], "s", "≤ 1.5")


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


def compare(what: str, peer: str, ours, theirs, bound: str, rounds: int = ROUNDS) -> None:
    """The first turn opens the connections, and does not count."""
    contenders = {"ours": ours, "theirs": theirs}
    in_turns(contenders, 1)
    record(what, peer, *in_turns(contenders, rounds).values(), "s", bound)


def repeated(bench: Bench, has_status: bool) -> None:
    size, run_true = f"{bench.count} workers", timed(bench.ours, "exec", "--", "true")
    with control_masters(bench) as shared:
        pdsh = timed(bench.pdsh, shared.replace("%", "%%"))
        compare(
            f"A repeated `exec`, {size}",
            "pdsh over ControlMaster",
            run_true,
            pdsh,
            target(bench, "≤ 0.6", "≤ 1"),
        )
        source = write_source(bench.podctl.folder / "source")
        push, rsync = timed(bench.ours, "push", source, "copy"), timed(bench.rsync, source, shared, "theirs")
        compare(
            f"A repeated `push`, {size}",
            "rsync over ControlMaster",
            push,
            rsync,
            target(bench, "≤ 0.4", "≤ 1"),
            rounds=5,
        )
        bench.check_copies()
    if has_status:
        bench.ours("launch", "--name", "job", "--detach", "--", "sleep", "600")
        try:
            compare(
                f"`status`, {size}", "`exec -- true`", timed(bench.podctl, "status", "job"), run_true, "≤ 1.5"
            )
        finally:
            bench.podctl("stop", "job", "--force")


if __name__ == "__main__":
    set_up()
    help_text()
    for count in map(int, sys.argv[1:] or (64, 256)):
        with pod_of(count) as made:
            repeated(made, has_status=count == 64)
