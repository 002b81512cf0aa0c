"""The input pipeline beside the usual one: speed, padding, memory and bytes fetched.

    .venv/bin/python -m benchmarks.input [speed] [memory] [preview] [fetch]

Each measurement is a process of its own. Imports and loading the tokenizer are not timed.

The corpus is 40,000 functions and classes of the installed Python packages, in 16 files. It is packed into
rows of 2,048 tokens, with up to 32 documents in each. One process reads the shares of 4 hosts in turn, for
one epoch. The peer neither shuffles nor keeps a position, and podctl, with 16 lanes, does both. Documents
that all have much the same length would leave more padding, since few combinations of them fill a row.

On one thread, a third of podctl's time on Parquet is in the tokenizer, and a fifth is reading and decoding
the files. The rest is packing, copying ids, and Python for each record. With gzip, decompressing and parsing
JSON take a tenth each. Another thread tokenizes a shuffle window in parts while its first rows are packed.
All else runs on one thread, which leaves part of a second core idle. Reading each lane on its own thread is
no faster.

`fetch` runs each host as its own process, with the `bytes` tokenizer, on files of about equal size. Unequal
files are sometimes split between hosts, which then fetch a little more. A host's memory grows until each
lane's shuffle window and read-ahead are full, and is level after that.
"""

import ast
import gzip
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.table import Section, record
from trainer.tasks.registry import pipeline_for

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
DOCUMENTS, FILES, HOSTS, LANES, ROWS, LENGTH = 40_000, 16, 4, 16, 128, 2048
LINES = range(8, 500)  # which gives documents of about 500 tokens
ROUNDS = 5
SUFFIXES = (".parquet", ".jsonl.gz")


def python_definitions() -> list[str]:
    """Real text of very unequal lengths: top-level functions and classes of the installed Python code."""

    def definitions() -> Iterator[str]:
        for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            try:
                source = path.read_text(encoding="utf-8")
                nodes, lines = ast.parse(source).body, source.split("\n")
            except (SyntaxError, ValueError):
                continue
            for node in nodes:
                if (
                    isinstance(node, ast.FunctionDef | ast.ClassDef)
                    and node.end_lineno - node.lineno in LINES
                ):
                    yield "\n".join(lines[node.lineno - 1 : node.end_lineno])

    texts = list(itertools.islice(definitions(), DOCUMENTS))
    return [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]


def write_corpus(folder: Path, texts: list[str], suffix: str, copies: int = 1) -> Path:
    """More copies make each file longer, with row groups of the same size."""
    folder.mkdir()
    for number in range(FILES):
        path, own = folder / f"train-{number:02}{suffix}", texts[number::FILES]
        if suffix == ".parquet":
            table = pyarrow.concat_tables([pyarrow.table({"text": own})] * copies)
            pyarrow.parquet.write_table(table, path, row_group_size=1000)
        else:
            lines = "".join(json.dumps({"text": text}) + "\n" for text in own).encode()
            path.write_bytes((gzip.compress(lines, 6) if suffix.endswith(".gz") else lines) * copies)
    return folder


def ours(source: dict[str, Any], hosts: list[int], lanes: int = LANES, workers: int = 0) -> dict[str, float]:
    from trainer.data.sources.catalog import build_catalog
    from trainer.data.sources.storage import Storage
    from trainer.data.stream.prefetch import Prefetcher
    from trainer.data.tokenization.tokenizer import load_tokenizer
    from trainer.spec.recipe.loader import stored_recipe

    data = {"sources": [source], "sequence_length": LENGTH, "lanes": lanes, "epochs": 1}
    settings = {"model": {"preset": "llama-tiny"}, "tokenizer": TOKENIZER, "data": data}
    recipe = stored_recipe(settings | {"train": {"batch_size": ROWS}}, "benchmark").resolve().recipe
    # The loopback Hub serves no tokenizer.
    tokenizer = load_tokenizer("bytes" if "hf" in source else TOKENIZER, Storage())
    start, tokens, rows = time.perf_counter(), 0, 0
    pipeline = pipeline_for(recipe.stream, build_catalog(recipe.stream, Storage()), tokenizer, Storage())
    for host in hosts:
        batches = Prefetcher(pipeline, np.array_split(range(lanes), HOSTS)[host].tolist(), None, workers)
        while not (batch := next(batches)).is_empty:
            tokens += np.count_nonzero(batch.fields["segments"])
            rows += np.count_nonzero(batch.fields["segments"][:, 0])
        batches.close()
    return _result(start, tokens, rows)


def usual(folder: str, packer: str, bins: int) -> dict[str, float]:
    """`load_dataset(streaming=True)`, `split_dataset_by_node`, a batched `map`, and a Grain packer."""
    import datasets
    import grain
    from datasets.distributed import split_dataset_by_node

    from trainer.data.sources.storage import Storage
    from trainer.data.tokenization.tokenizer import load_tokenizer

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(TOKENIZER, Storage())

    def tokenize(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        documents = (ids[1:] for ids in tokenizer.encode_documents(batch["text"]))
        return {"ids": [ids[at : at + LENGTH] for ids in documents for at in range(0, len(ids), LENGTH)]}

    class Stream(grain.IterDataset):
        def __init__(self, records: Any) -> None:
            super().__init__()
            self._records = records

        def __iter__(self) -> Any:
            return Records(iter(self._records))

    class Records(grain.DatasetIterator):
        """With no state, which spares the peer the cost of being resumable."""

        def __init__(self, records: Any) -> None:
            super().__init__()
            self._records = records

        def __next__(self) -> Any:
            return {"ids": np.asarray(next(self._records)["ids"], np.int32)}

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            raise NotImplementedError

    files = sorted(map(str, Path(folder).iterdir()))
    kind = "parquet" if files[0].endswith(".parquet") else "json"
    start, tokens, rows = time.perf_counter(), 0, 0
    whole = datasets.load_dataset(kind, data_files=files, split="train", streaming=True)
    for host in range(HOSTS):
        records = split_dataset_by_node(whole, host, HOSTS).map(
            tokenize, batched=True, remove_columns=["text"]
        )
        pack = getattr(grain.experimental, f"{packer}PackIterDataset")
        packed = pack(
            Stream(records), length_struct={"ids": LENGTH}, num_packing_bins=bins, max_sequences_per_bin=32
        )
        for batch in grain.experimental.ThreadPrefetchIterDataset(
            packed.batch(ROWS // HOSTS), prefetch_buffer_size=4
        ):
            tokens += np.count_nonzero(batch["ids_segment_ids"])
            rows += len(batch["ids"])
    return _result(start, tokens, rows)


def bare(folder: str) -> dict[str, float]:
    from trainer.data.sources.storage import Storage
    from trainer.data.tokenization.tokenizer import load_tokenizer

    tokenizer, texts = (
        load_tokenizer(TOKENIZER, Storage()),
        pyarrow.parquet.read_table(folder)["text"].to_pylist(),
    )
    start = time.perf_counter()
    tokens = sum(
        len(ids) + 1 for at in range(0, len(texts), 1000) for ids in tokenizer.encode(texts[at : at + 1000])
    )
    return _result(start, tokens, tokens / LENGTH)


def previewed(folder: str, lanes: int, is_run: bool) -> dict[str, float]:
    """Ten steps of a row of 8,192 tokens for each lane: as `data preview` reads them, or as a host does."""
    from trainer.operations.data import open_pipeline, preview
    from trainer.spec.recipe.loader import stored_recipe

    data = {"sources": [{"files": folder}], "sequence_length": 8192, "lanes": lanes}
    settings = {"model": {"preset": "llama-tiny"}, "tokenizer": TOKENIZER, "data": data}
    recipe = stored_recipe(settings | {"train": {"batch_size": lanes}}, "benchmark").resolve().recipe
    start = time.perf_counter()
    if is_run:
        given = itertools.islice(open_pipeline(recipe, None)[0].training_batches(range(lanes)), 10)
    else:
        given = preview(recipe, None, 1, 10, None)
    return _result(start, 0, sum(1 for _ in given))


def _result(start: float, tokens: int, rows: float) -> dict[str, float]:
    status = Path("/proc/self/status")  # Linux's `ru_maxrss` starts at the parent's.
    peak = int(status.read_text().split("VmHWM:")[1].split()[0])
    return {
        "tokens": int(tokens),
        "rate": tokens / (time.perf_counter() - start),
        "padding": 1 - tokens / (rows * LENGTH),
        "mebibytes": peak / 1024,
    }


def measure(function: Any, *arguments: Any, **variables: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.input", "--one", json.dumps([function.__name__, *arguments])]
    return json.loads(
        subprocess.check_output(command, env=os.environ | variables, timeout=900).splitlines()[-1]
    )


def speed(root: Path, texts: list[str]) -> None:
    for suffix in SUFFIXES:
        folder = str(write_corpus(root / f"speed{suffix}", texts, suffix))
        contenders = {
            "usual, first fit, 32 bins": (usual, folder, "FirstFit", 32),
            "podctl": (ours, {"files": folder}, list(range(HOSTS))),
        }
        if suffix == ".parquet":
            contenders["usual, first fit, 128 bins"] = (usual, folder, "FirstFit", 128)
            contenders["usual, best fit, 128 bins"] = (usual, folder, "BestFit", 128)
            contenders["bare tokenizer"] = (bare, folder)
        rounds = [{name: measure(*call) for name, call in contenders.items()} for _ in range(ROUNDS)]
        assert len({result["tokens"] for results in rounds for result in results.values()}) == 1
        print(f"\n{suffix}: {rounds[0]['podctl']['tokens']:,} tokens; median of {ROUNDS}")
        for name in contenders:
            rates = [results[name]["rate"] for results in rounds]
            peers = [results["usual, first fit, 32 bins"]["rate"] for results in rounds]
            ratios = sorted(rate / peer for rate, peer in zip(rates, peers, strict=True))
            print(
                f"{name:28} {statistics.median(rates) / 1e6:5.2f} M tokens/s  "
                f"{statistics.median(ratios):4.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})  "
                f"padding {rounds[0][name]['padding']:.2%}"
            )
        peer, own = ([each[name]["rate"] / 1e6 for each in rounds] for name in list(contenders)[:2])
        record(Section.INPUT, f"Pack `{suffix}`", "`datasets` and Grain", own, peer, "M tokens/s")


def memory(root: Path, texts: list[str]) -> None:
    folders = [str(write_corpus(root / f"memory{copies}", texts, ".parquet", copies)) for copies in (1, 10)]
    print("\nPeak memory on the corpus, and on 10 times as much")
    for name, results in {
        "podctl": [measure(ours, {"files": folder}, list(range(HOSTS))) for folder in folders],
        "usual": [measure(usual, folder, "FirstFit", 32) for folder in folders],
    }.items():
        small, large = (result["mebibytes"] for result in results)
        print(f"{name:8} {small:.0f} MiB, {large:.0f} MiB: {large / small:.2f}x")


def preview(root: Path, texts: list[str]) -> None:
    folder = str(write_corpus(root / "preview", texts, ".parquet", 30))
    print("\nPeak memory at 8,192 tokens a row")
    peaks = {
        (lanes, is_run): measure(previewed, folder, lanes, is_run)["mebibytes"]
        for lanes, is_run in ((64, True), (64, False), (512, False))
    }
    for (lanes, is_run), peak in peaks.items():
        way = "all lanes at once" if is_run else "data preview"
        print(f"{way:18} {lanes:3} lanes: {peak:.0f} MiB, {peak / peaks[64, True]:.2f}x")


def fetch(root: Path, texts: list[str]) -> None:
    from tests.support.hub import NAME, Hub

    print(f"\nBytes that {HOSTS} hosts fetch from a loopback Hub, over the data's; a host's peak memory")
    for suffix, copies in ((".parquet", 1), (".jsonl", 1), (".jsonl.gz", 1), (".jsonl.gz", 10)):
        folder = write_corpus(root / f"fetch{suffix}{copies}", texts, suffix, copies)
        files = {f"en/{path.name}": path.read_bytes() for path in folder.iterdir()}
        size = sum(map(len, files.values()))
        for lanes in (4, 64):
            with Hub() as hub:
                hub.commit(files | {f"en/validation-0{suffix}": files[f"en/train-00{suffix}"]})
                variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(root / "hf")}
                source = {"hf": NAME, "config": "en"}
                results = [measure(ours, source, [host], lanes, **variables) for host in range(HOSTS)]
            fetched = sum(hub.bytes_served[name] for name in files)
            peak = max(result["mebibytes"] for result in results)
            print(
                f"{suffix:10} {size / 2**20:4.0f} MiB, {lanes:2} lanes: {fetched / size:.3f}x, {peak:.0f} MiB"
            )


def main() -> None:
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    if sys.argv[1:2] == ["--one"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps(globals()[name](*arguments)))
        return
    texts = python_definitions()
    with tempfile.TemporaryDirectory() as root:
        for part in (speed, memory, preview, fetch):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(root), texts)


if __name__ == "__main__":
    main()
