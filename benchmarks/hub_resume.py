"""A resume halfway through zstd files on a loopback Hub that enforces the real one's resolver limit.

    .venv/bin/python -m benchmarks.hub_resume

The corpus is shaped like the Pile: 30 files of JSON Lines, for 64 lanes on 4 hosts.
Each measurement is one host's process. Imports are not timed.

Each file has 160 MiB, and 530 MiB when decompressed. The Hub redirects to a download server. Each lane
resumes halfway through its largest piece of a file, and the time runs until the host's first batch. The
peers download and decompress those bytes, and do nothing else.

A host's 16 lanes lie in 7 or 8 files, which it downloads once. But each lane needs its own decoder, because
it advances at its own pace and a zstd decoder cannot be copied. So podctl decompresses twice as much as the
peer that reads each file once, on one thread. Opening the lanes and packing their first rows takes a fixed
time. Of the rest, by a profile on one thread, 55% is decompression, a third is HTTP in Python, and 7% is
counting lines.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import Any

import pyarrow

from benchmarks.input import python_definitions
from benchmarks.table import Section, in_turns, record
from tests.support.hub import NAME, Hub
from trainer.tasks.registry import pipeline_for

FILES, LANES, HOSTS, ROUNDS = 30, 64, 4, 5
COPIES = 8  # of the texts in each file, which then holds about 530 MiB
SOURCE = {"hf": NAME, "config": "en"}


def make_pipeline(catalog: Any = None) -> Any:
    from tests.support.corpus import make_recipe
    from trainer.data.sources.catalog import build_catalog
    from trainer.data.sources.storage import Storage
    from trainer.data.tokenization.tokenizer import BYTES

    data = {"lanes": LANES, "sequence_length": 2048, "shuffle": False}
    recipe = make_recipe([SOURCE], data=data, train={"batch_size": LANES})
    return pipeline_for(recipe.stream, catalog or build_catalog(recipe.stream, Storage()), BYTES, Storage())


def list_pieces() -> dict[str, Any]:
    """The catalog, and for each lane its largest piece: the index, and the file."""
    from trainer.data.stream.shares import shard_files

    pipeline = make_pipeline()
    shares = shard_files(pipeline.files_of("data.sources.0"), LANES)
    largest = [max(enumerate(share), key=lambda each: each[1].size) for share in shares]
    return {"catalog": pipeline.catalog, "places": [(index, piece.file.path) for index, piece in largest]}


def resume(catalog: Any, pieces: dict[str, int], line: int) -> float:
    """Until the first batch."""
    import trainer.data.sources.hub  # noqa: F401

    def position(piece: int) -> dict[str, Any]:
        window = {"epoch": 0, "piece": piece, "cursor": line, "tally": {}}
        mix = {"since": 1, "tokens": [0], "sources": [{"window": window, "document": 0, "offset": 0}]}
        return {"step": 1, "block": {"number": 1, "limit": 128, "mix": mix}, "rows": 0}

    pipeline, positions = make_pipeline(catalog), {lane: position(piece) for lane, piece in pieces.items()}
    started = time.perf_counter()
    assert not next(pipeline.training_batches(list(map(int, pieces)), positions)).is_empty
    return time.perf_counter() - started


def fetch_and_inflate(addresses: list[str], count: int, threads: int) -> float:
    """The first `count` bytes of each file's text, and nothing else."""
    import urllib.request

    def read(address: str) -> None:
        with urllib.request.urlopen(address) as answer:
            stream, left = pyarrow.CompressedInputStream(answer, "zstd"), count
            buffer = bytearray(1 << 18)
            while left > 0:
                left -= stream.readinto(buffer)

    started = time.perf_counter()
    with ThreadPool(threads) as pool:
        pool.map(read, addresses, chunksize=1)
    return time.perf_counter() - started


def in_a_process(hub: Hub, function: Callable[..., Any], *arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as home:
        answer = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.hub_resume", function.__name__],
            input=json.dumps(arguments).encode(),
            env=os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": home},
            timeout=900,
        )
    return json.loads(answer.splitlines()[-1])


def main() -> None:
    lines = [json.dumps({"text": text}) + "\n" for text in python_definitions()]
    random.Random(0).shuffle(lines)
    text = "".join(lines).encode()
    content = pyarrow.compress(text * COPIES, "zstd", asbytes=True)
    halfway, half = len(lines) * COPIES // 2, len(text) * COPIES // 2
    print(f"{FILES} files of {len(content) >> 20} MiB, which inflate to {2 * half >> 20} MiB")
    with Hub() as hub:
        names = [f"en/train-{number:02}.jsonl.zst" for number in range(FILES)]
        hub.commit(dict.fromkeys([*names, "en/validation-0.jsonl.zst"], content))
        listed, calls_per_file = in_a_process(hub, list_pieces), []
        hosts = [range(host * LANES // HOSTS, (host + 1) * LANES // HOSTS) for host in range(HOSTS)]

        def ours(lanes: range) -> float:
            hub.resolver_calls.clear()
            hub.bytes_served.clear()
            hub.downloads.requests.clear()
            pieces = {lane: listed["places"][lane][0] for lane in lanes}
            seconds = in_a_process(hub, resume, listed["catalog"], pieces, halfway)
            calls_per_file.append(max(hub.resolver_calls.values()))
            requests, files = len(hub.downloads.requests), len(hub.resolver_calls)
            print(f"  {files} files, {hub.resolver_calls.total()} resolver calls, {requests} downloads")
            return seconds

        def theirs(lanes: range, *, each_file_once: bool) -> float:
            paths = [listed["places"][lane][1].partition(f"@{hub.head}/")[2] for lane in lanes]
            chosen = sorted(set(paths)) if each_file_once else paths
            addresses = [f"{hub.url}/datasets/{NAME}/resolve/{hub.head}/{path}" for path in chosen]
            return in_a_process(hub, fetch_and_inflate, addresses, half, 1 if each_file_once else len(lanes))

        seconds = in_turns(
            {
                "ours": lambda: sum(map(ours, hosts)) / HOSTS,
                "each lane": lambda: sum(theirs(lanes, each_file_once=False) for lanes in hosts) / HOSTS,
                "each file": lambda: sum(theirs(lanes, each_file_once=True) for lanes in hosts) / HOSTS,
            },
            ROUNDS,
        )
    print(f"Resolver calls for one file: at most {max(calls_per_file)}")
    for peer, name in (("Bare read per file", "each file"), ("Bare read per lane", "each lane")):
        record(Section.INPUT, "Resume from the Hub", peer, seconds["ours"], seconds[name], "s")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](*json.load(sys.stdin))))
    else:
        main()
