"""`data prepare`: turn a source into shards of ArrayRecord, on several processes, and go on after a stop.

The source is cut into work units. Each writes its shards in order, and after each a mark of its progress.
"""

import contextlib
import functools
import multiprocessing
import os
import queue
import signal
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, process, wait
from dataclasses import asdict, dataclass
from typing import Any

from trainer.data.convert.shard_writer import Folder, Mark, UnitWriter, mark_name
from trainer.data.sources.catalog import list_code, list_files
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.manifest import Manifest, TokenizerFacts, read_manifest
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.checks import check_filter_fields, check_prepared
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.shares import blocks_of, is_read_from_start
from trainer.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from trainer.runtime.buckets import configure_buckets
from trainer.runtime.children import end_with_parent
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.recipe.data import Source
from trainer.spec.sources.files import PREPARED_MANIFEST, format_of

# What marks mean depends on these.
_UNITS, _MIN_UNIT_BYTES = 32, 64 << 10
_MIN_CUT_TABLE_BYTES = 64 << 20
_SECONDS_BETWEEN_REPORTS = 0.2


@dataclass(frozen=True)
class Conversion:
    source: Source
    out: str
    tokenizer: str | None
    seed: int
    shard_bytes: int
    jobs: int | None
    staged_root: str | None


def convert(conversion: Conversion) -> Iterator[dict[str, Any]]:
    """Messages: `note`s, `progress`, and a `summary`."""
    source, folder = conversion.source, Folder(conversion.out)
    storage = Storage(conversion.staged_root, python_docs().encode() if source.builtin else b"")
    tokenizer = load_tokenizer(conversion.tokenizer, storage) if conversion.tokenizer else None
    manifest, is_new = _open_manifest(conversion, folder, storage, tokenizer)
    if manifest.is_complete:
        yield {"note": f"{conversion.out} is already complete."}
    else:
        corpus = _corpus(conversion, manifest, storage, tokenizer)
        check_prepared(corpus, tokenizer)
        check_filter_fields("source", corpus)
        if is_new:
            folder.write(PREPARED_MANIFEST, manifest.model_dump_json().encode())
        units = _plan(list(corpus.files), manifest.shard_bytes)
        marks = folder.read_marks(len(units))
        if kept := sum(len(mark.shards) for mark in marks):
            yield {"note": f"Going on after the {kept} shard{'s' if kept > 1 else ''} already written."}
        try:
            revision = tokenizer.revision if tokenizer else None
            yield from _run_units(units, marks, conversion, (conversion, manifest, storage, revision))
            manifest.tally = dict(sum((Counter(mark.tally) for mark in marks), Counter()))
            manifest.shards, manifest.is_complete = [shard for mark in marks for shard in mark.shards], True
            if not manifest.shards:
                raise corpus.nothing_kept("The source", Counter(manifest.tally))
        except (RequestError, WorkError):
            # With nothing to keep, the folder is left free for a fixed source.
            if not any(mark.shards for mark in folder.read_marks(len(units))):
                folder.remove([*map(mark_name, range(len(units))), PREPARED_MANIFEST])
            raise
        folder.write(PREPARED_MANIFEST, manifest.model_dump_json().encode())
    folder.remove([name for name in folder.names() if name.startswith(".podctl-")])
    yield {"summary": manifest.model_dump(include={"kind", "shards", "tally"})}


def _open_manifest(
    conversion: Conversion, folder: Folder, storage: Storage, tokenizer: Tokenizer | None
) -> tuple[Manifest, bool]:
    source, out, names = conversion.source, conversion.out, folder.names()
    stored = read_manifest(out, Storage()) if PREPARED_MANIFEST in names else None
    if stored is None and any(not name.startswith(".") for name in names):
        raise RequestError(f"{out} already holds other files.", hint="Name a new or an empty folder.")
    # A Hub source stays at the commit that it began with.
    files = stored.files if stored and source.hf else list(map(asdict, list_files(source, storage)))
    name = str(conversion.tokenizer)
    facts = (
        TokenizerFacts(name=name, digest=tokenizer.digest, vocab_size=tokenizer.vocab_size)
        if tokenizer
        else None
    )
    wanted = Manifest(
        kind="tokens" if tokenizer else "text",
        tokenizer=facts,
        source=source.model_dump(mode="json", exclude_defaults=True, exclude={"on_error"}),
        seed=conversion.seed,
        shard_bytes=conversion.shard_bytes,
        files=[file for file in files if not file["path"].startswith(f"{out}/")],
        code=list(map(asdict, list_code(source.transform, storage))) if source.transform else [],
    )
    differences = {
        "another source, or other keys of it": "source",
        "files that have changed since": "files",
        "a transform that has changed since": "code",
        "another --tokenizer": "tokenizer",
        "another --seed": "seed",
        "another --shard-size": "shard_bytes",
    }
    for cause, key in differences.items():
        if stored and getattr(stored, key) != getattr(wanted, key):
            raise RequestError(
                f"{out} was begun with {cause}.", hint="Name another folder, or empty this one."
            )
    return stored or wanted, stored is None


def _corpus(
    conversion: Conversion, manifest: Manifest, storage: Storage, tokenizer: Tokenizer | None
) -> Corpus:
    files = [DataFile(**file) for file in manifest.files]
    return Corpus(
        conversion.source, files, storage, manifest.seed, tokenizer.vocab_size if tokenizer else 2**31
    )


def _plan(files: list[DataFile], shard_bytes: int) -> list[list[Piece]]:
    """In the source's order, and the same for any number of processes."""
    size = min(max(sum(file.size for file in files) // _UNITS, _MIN_UNIT_BYTES), shard_bytes)
    units: list[list[Piece]] = []
    held = size
    for file in files:
        # A cut through a row group has it read twice.
        most = max(size, _MIN_CUT_TABLE_BYTES) if format_of(file.path) == "parquet" else size
        for piece in blocks_of(file, max(file.size, 1) if is_read_from_start(file) else most):
            if held + piece.size > size:
                units.append([])
                held = 0
            units[-1].append(piece)
            held += piece.size
    return units


def _run_units(
    units: list[list[Piece]], marks: list[Mark], conversion: Conversion, setting: tuple[Any, ...]
) -> Iterator[dict[str, Any]]:
    """Brings `marks` up to date."""
    sizes = [sum(piece.size for piece in unit) for unit in units]
    waiting = [number for number, mark in enumerate(marks) if mark.piece < len(units[number])]
    reached = [
        (0 if number in waiting else sizes[number], mark.documents) for number, mark in enumerate(marks)
    ]
    context = multiprocessing.get_context("spawn")
    reports = context.Queue()
    jobs = max(min(conversion.jobs or _usable_cores(), len(waiting)), 1)
    pool = ProcessPoolExecutor(jobs, context, functools.partial(_become_worker, reports, *setting))
    try:
        running = {pool.submit(_run_unit, number, units[number], marks[number]): number for number in waiting}
        while running:
            finished, _ = wait(running, _SECONDS_BETWEEN_REPORTS, "FIRST_EXCEPTION")
            with contextlib.suppress(queue.Empty):
                while True:
                    number, *counts = reports.get_nowait()
                    reached[number] = max(reached[number], tuple(counts))
            for future in finished:
                number = running.pop(future)
                marks[number] = future.result()
                reached[number] = sizes[number], marks[number].documents
            done, documents = map(sum, zip(*reached, strict=True))
            yield {"progress": {"bytes": done, "total_bytes": sum(sizes), "documents": documents}}
    except process.BrokenProcessPool:
        raise WorkError(
            "A process that converts the data died.",
            hint="If it ran out of memory, run this again with fewer --jobs.",
        ) from None
    finally:
        for child in multiprocessing.active_children():
            child.kill()  # What one has written is marked; waiting for the rest could take hours.
        pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_worker: dict[str, Any] = {}


def _become_worker(
    reports: Any, conversion: Conversion, manifest: Manifest, storage: Storage, revision: str | None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    configure_buckets()
    tokenizer = load_tokenizer(conversion.tokenizer, storage, revision) if conversion.tokenizer else None
    corpus = _corpus(conversion, manifest, storage, tokenizer)
    _worker["writer"] = UnitWriter(
        corpus, tokenizer, Folder(conversion.out), manifest.shard_bytes, reports.put
    )


def _run_unit(number: int, pieces: list[Piece], mark: Mark) -> Mark:
    return _worker["writer"].write(number, pieces, mark)
