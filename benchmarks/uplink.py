"""A first `push` over a slow uplink, beside parallel rsync: `.venv/bin/python -m benchmarks.uplink`.

Both reach the workers through a relay that gives all connections one budget. The workers reach each other
directly, as in a pod. The files are random bytes, so that compression helps nobody.

The workers start with neither the files nor podctl's agent, and their TLS and checksums share this
machine's cores. The relay adds no latency. podctl sends 1 MiB for each round trip, so a link with high
latency would gain less.
"""

import argparse
import random
from pathlib import Path

from benchmarks.fanout import OUR_KEY_EXCHANGE, Bench, pod_of, set_up
from benchmarks.table import Section, in_turns, record, seconds_for
from tests.support.cli import write
from tests.support.uplink import Uplink

WORKERS, FILES, MEGABYTES = 16, 20, 100


def route_through(uplink: Uplink, bench: Bench) -> None:
    """podctl and rsync read the same SSH configuration."""
    direct, config = bench.servers[0].port, Path(bench.ssh.removeprefix("-F "))
    config.write_text(config.read_text().replace(f"Port {direct}\n", f"Port {uplink.port}\n"))
    known = bench.podctl.folder / "known_hosts"
    known.write_text(known.read_text().replace(f"]:{direct} ", f"]:{uplink.port} "))


def compare(bench: Bench, uplink: Uplink, megabits: int, rounds: int) -> None:
    content = random.Random(0)
    files = {f"shard-{n:02}": content.randbytes(MEGABYTES * 10**6 // FILES) for n in range(FILES)}
    source = write(bench.podctl.folder / "source", files)

    def first_copy(name, client) -> float:
        bench.wipe()
        before = uplink.bytes_sent
        seconds = seconds_for(client)
        sent = (uplink.bytes_sent - before) / 1e6
        print(f"  {name:6} {seconds:5.1f} s, {sent:5,.0f} MB up the link, {8 * sent / seconds:.0f} Mbit/s")
        assert sent >= MEGABYTES, "it went around the relay"
        for server in bench.servers:
            assert {name: (server.home / "copy" / name).read_bytes() for name in files} == files
        return seconds

    def push() -> None:
        print(f"  podctl peak {bench.output_and_peak('push', source, 'copy')[1]:.0f} MB")

    contenders = {
        "podctl": lambda: first_copy("podctl", push),
        "rsync": lambda: first_copy("rsync", lambda: bench.rsync(source, OUR_KEY_EXCHANGE)),
    }
    what = f"First `push` of {MEGABYTES} MB at {megabits} Mbit/s, {bench.count} workers"
    record(Section.COMMANDS, what, "rsync, tuned", *in_turns(contenders, rounds).values(), "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=250, help="the uplink's rate, per second")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    set_up()
    with pod_of(WORKERS) as bench, Uplink(bench.servers, arguments.megabits * 1e6 / 8) as uplink:
        route_through(uplink, bench)
        compare(bench, uplink, arguments.megabits, arguments.rounds)


if __name__ == "__main__":
    main()
