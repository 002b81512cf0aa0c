"""Turn a source into shards of ArrayRecord, on several processes, and resume after an interruption.

The source is cut into work units. Each unit writes its shards in order, and saves its state after each.
"""

import contextlib
import fcntl
import functools
import glob
import os
import queue
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import asdict, dataclass
from typing import Any

from trainer.data.convert.shard_writer import Folder, UnitState, UnitWriter, state_name, unit_of
from trainer.data.processes import CONTEXT, process_pool
from trainer.data.sources.catalog import first_change, list_again, list_code, list_files
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, MIGRATION_NOTICE, Conventions
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.folders.prepared import Manifest, TokenizerInfo, faulty_shards, read_manifest
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.checks import survey_source
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.shares import blocks_of, is_read_from_start
from trainer.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from trainer.spec.errors import RequestError, WorkError, counted, first_few
from trainer.spec.recipe.source import Source
from trainer.spec.sources.files import PREPARED_MANIFEST, format_of, is_url
from trainer.spec.storage.lease import LeaseFile
from trainer.spec.storage.store import open_store

# The saved states of the units depend on these numbers.
_UNITS, _MIN_UNIT_BYTES = 32, 64 << 10
_MIN_CUT_TABLE_BYTES = 64 << 20
_SECONDS_BETWEEN_REPORTS = 0.2

LEASE = ".podctl-lease"
_SECONDS_BETWEEN_RENEWALS, _SECONDS_TO_LAPSE = 3, 20


@dataclass(frozen=True)
class Conversion:
    source: Source
    out: str
    tokenizer: str | None
    seed: int
    shard_bytes: int
    jobs: int | None
    staged_root: str | None


@dataclass(frozen=True)
class _Job:
    conversion: Conversion
    manifest: Manifest
    storage: Storage
    tokenizer_revision: str | None


def convert(conversion: Conversion) -> Iterator[dict[str, Any]]:
    """Yield `note` and `progress` messages, and then a `summary`."""
    source, folder = conversion.source, Folder(conversion.out)
    storage = Storage(conversion.staged_root, python_docs().encode() if source.builtin else b"")
    with exclusively(conversion.out):
        stored = _stored_manifest(folder)
        conventions = stored.conventions if stored else DEFAULT_CONVENTIONS
        tokenizer = _tokenizer(conversion, storage, None, conventions)
        manifest, notes = _open_manifest(conversion, stored, storage, tokenizer)
        yield from ({"note": f"source: {note}"} for note in notes)
        job = _Job(conversion, manifest, storage, tokenizer.revision if tokenizer else None)
        if manifest.is_complete:
            yield from _rewrite_faulty_units(job)
        else:
            yield from _write(job, tokenizer, is_new=stored is None)
        folder.remove([name for name in folder.names() if name.startswith(".podctl-") and name != LEASE])
    yield {"summary": manifest.model_dump(include={"kind", "shards", "tally"})}


def _write(job: _Job, tokenizer: Tokenizer | None, *, is_new: bool) -> Iterator[dict[str, Any]]:
    manifest, folder, corpus = job.manifest, Folder(job.conversion.out), _corpus(job, tokenizer)
    yield from ({"note": note} for note in survey_source("source", corpus, tokenizer))
    if is_new:
        folder.write(PREPARED_MANIFEST, manifest.model_dump_json().encode())
    units = _plan(manifest)
    states = folder.read_states(len(units))
    if kept := sum(len(state.shards) for state in states):
        yield {"note": f"Going on after the {counted(kept, 'shard')} already written."}
    try:
        yield from _run_units(units, states, job)
        manifest.tally = dict(sum((Counter(state.tally) for state in states), Counter()))
        manifest.shards, manifest.is_complete = [shard for state in states for shard in state.shards], True
        if not manifest.shards:
            raise corpus.nothing_kept("The source", Counter(manifest.tally))
    except (RequestError, WorkError):
        # If no shard was written, clear the folder, so that it can be used with a corrected source.
        if not any(state.shards for state in folder.read_states(len(units))):
            folder.remove([*map(state_name, range(len(units))), PREPARED_MANIFEST])
        raise
    folder.write(PREPARED_MANIFEST, manifest.model_dump_json().encode())


def _rewrite_faulty_units(job: _Job) -> Iterator[dict[str, Any]]:
    manifest, out = job.manifest, job.conversion.out
    files = {file.path: file for file in Storage().match(out if is_url(out) else glob.escape(out))}
    faulty = [shard for shard, _ in faulty_shards(out, manifest, files, Storage())]
    if not faulty:
        yield {"note": f"{out} is already complete."}
        return
    names = first_few([shard.name for shard in faulty])
    yield {"note": f"Writing again what is missing or damaged: {names}."}
    units = _plan(manifest)
    states = [UnitState(piece=len(unit)) for unit in units]
    for shard in manifest.shards:
        states[unit_of(shard)].shards.append(shard)
    for shard in faulty:
        states[unit_of(shard)] = UnitState()
    yield from _run_units(units, states, job)
    manifest.shards = [shard for state in states for shard in state.shards]
    Folder(out).write(PREPARED_MANIFEST, manifest.model_dump_json().encode())


def _stored_manifest(folder: Folder) -> Manifest | None:
    names = folder.names()
    stored = read_manifest(folder.path, Storage()) if PREPARED_MANIFEST in names else None
    if stored is None and any(not name.startswith(".") for name in names):
        raise RequestError(f"{folder.path} already holds other files.", hint="Name a new or an empty folder.")
    return stored


def _tokenizer(
    conversion: Conversion, storage: Storage, revision: str | None, conventions: Conventions
) -> Tokenizer | None:
    name = conversion.tokenizer
    return load_tokenizer(name, storage, revision, conventions=conventions) if name else None


def _open_manifest(
    conversion: Conversion, stored: Manifest | None, storage: Storage, tokenizer: Tokenizer | None
) -> tuple[Manifest, list[str]]:
    """Return the stored manifest if it still applies, or a new one, with notes on the source's files."""
    source, out = conversion.source, conversion.out
    settings = source.model_dump(mode="json", exclude_defaults=True, exclude={"on_error", "name"})
    if stored and not stored.is_complete and source.quoting:
        stored.source.setdefault("quoting", source.quoting)  # The user may add it after an ambiguous row.
    if stored and stored.source != settings:
        raise _begun_with(out, "another source, or other keys of it")
    # A Hub source stays at the commit that it began with.
    if stored and not source.hf:
        listed = list_again(source, storage, stored.files, out)
        if first_change(stored.files, listed):
            raise _begun_with(out, "files that have changed since")
    files, notes = ([], []) if stored else list_files(source, storage, out)
    facts = None
    if tokenizer:
        name = str(conversion.tokenizer)
        facts = TokenizerInfo(name=name, digest=tokenizer.digest, vocab_size=tokenizer.vocab_size)
    requested = Manifest(
        kind="tokens" if tokenizer else "text",
        tokenizer=facts,
        source=settings,
        seed=conversion.seed,
        shard_bytes=conversion.shard_bytes,
        files=list(map(asdict, files)),
        code=list(map(asdict, list_code(source.transform, storage))) if source.transform else [],
    )
    differences = {
        "a transform that has changed since": "code",
        "another --tokenizer": "tokenizer",
        "another --seed": "seed",
        "another --shard-size": "shard_bytes",
    }
    for cause, key in differences.items():
        if stored and getattr(stored, key) != getattr(requested, key):
            raise _begun_with(out, cause)
    return stored or requested, notes


def _begun_with(out: str, cause: str) -> RequestError:
    return RequestError(f"{out} was begun with {cause}.", hint="Name another folder, or empty this one.")


def _corpus(job: _Job, tokenizer: Tokenizer | None) -> Corpus:
    manifest, vocab_size = job.manifest, tokenizer.vocab_size if tokenizer else 2**31
    files = [DataFile(**file) for file in manifest.files]
    return Corpus(
        job.conversion.source, files, job.storage, manifest.seed, vocab_size, conventions=manifest.conventions
    )


def _plan(manifest: Manifest) -> list[list[Piece]]:
    """Cut the source into units, in its order. The result does not depend on the number of processes."""
    files, shard_bytes = [DataFile(**file) for file in manifest.files], manifest.shard_bytes
    size = min(max(sum(file.size for file in files) // _UNITS, _MIN_UNIT_BYTES), shard_bytes)
    units: list[list[Piece]] = []
    unit_bytes = size
    for file in files:
        # A row group that is split between two pieces is read twice.
        piece_bytes = max(size, _MIN_CUT_TABLE_BYTES) if format_of(file.path) == "parquet" else size
        for piece in blocks_of(file, max(file.size, 1) if is_read_from_start(file) else piece_bytes):
            if unit_bytes + piece.size > size:
                units.append([])
                unit_bytes = 0
            units[-1].append(piece)
            unit_bytes += piece.size
    return units


def _run_units(units: list[list[Piece]], states: list[UnitState], job: _Job) -> Iterator[dict[str, Any]]:
    if job.manifest.conventions != DEFAULT_CONVENTIONS:
        yield {"note": MIGRATION_NOTICE}
    sizes = [sum(piece.size for piece in unit) for unit in units]
    waiting = [number for number, state in enumerate(states) if state.piece < len(units[number])]
    reached = [
        (0 if number in waiting else sizes[number], state.documents) for number, state in enumerate(states)
    ]
    reports = CONTEXT.Queue()
    with process_pool(
        job.conversion.jobs, len(waiting), functools.partial(_make_writer, reports, job)
    ) as submit:
        running = {submit(number, units[number], states[number]): number for number in waiting}
        while running:
            finished, _ = wait(running, _SECONDS_BETWEEN_REPORTS, "FIRST_EXCEPTION")
            with contextlib.suppress(queue.Empty):
                while True:
                    number, *counts = reports.get_nowait()
                    reached[number] = max(reached[number], tuple(counts))
            for future in finished:
                number = running.pop(future)
                states[number] = future.result()
                reached[number] = sizes[number], states[number].documents
            done, documents = map(sum, zip(*reached, strict=True))
            yield {"progress": {"bytes": done, "total_bytes": sum(sizes), "documents": documents}}


def _make_writer(reports: Any, job: _Job) -> Callable[[int, list[Piece], UnitState], UnitState]:
    manifest, folder = job.manifest, Folder(job.conversion.out)
    tokenizer = _tokenizer(job.conversion, job.storage, job.tokenizer_revision, manifest.conventions)
    return UnitWriter(_corpus(job, tokenizer), tokenizer, folder, manifest.shard_bytes, reports.put).write


def exclusively(folder: str) -> contextlib.AbstractContextManager[None]:
    if folder.startswith("gs://"):
        return _leased(folder)
    return contextlib.nullcontext() if is_url(folder) else _locked(folder)


def _in_use(folder: str) -> RequestError:
    return RequestError(
        f"Another `podctl data prepare` is at work in {folder}.", hint="Wait for it, or name another folder."
    )


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except FileExistsError:
        raise RequestError(f"{folder} is a file.", hint="Name a folder for the shards.") from None
    except OSError as error:
        raise WorkError(
            f"Cannot write to {folder}: {error.strerror}.", hint="Check the permissions there."
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None
        except OSError:
            pass  # Lustre is often mounted without locks.
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _leased(folder: str) -> Iterator[None]:
    lease = LeaseFile(
        open_store(folder),
        LEASE,
        secrets.token_bytes,
        renew_every=_SECONDS_BETWEEN_RENEWALS,
        lapse_after=_SECONDS_TO_LAPSE,
    )
    while lease.read() is not None and not lease.has_lapsed():
        if not lease.wait_for_lapse():
            raise _in_use(folder)
    if not lease.take():
        raise _in_use(folder)
    try:
        yield
    finally:
        lease.release(None)
