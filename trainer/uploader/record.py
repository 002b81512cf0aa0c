"""Keep a copy of the run's record, state, events and log tails beside its checkpoints."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.spec.storage import archives, record_folder
from trainer.spec.storage.claim import owner_of, recorded_run
from trainer.spec.storage.record_folder import BLOCK_BYTES, PODCTL_FILE, RECORD, SAVED_STEPS, TENSORBOARD
from trainer.spec.storage.store import Store
from trainer.spec.stored import parse_versioned
from trainer.uploader.trackers import NewEvents

_LOG_BLOCKS = 4
_STATE_VERSION = 1  # This must equal `VERSION` in podctl's `worker/protocol/state.py`.


def parse_state(content: bytes | None, name: str) -> dict[str, Any]:
    return parse_versioned(content, _STATE_VERSION, f"The runner state {name}")


class _GrowingFile:
    """Reads a log that has the parts `NAME` and `NAME.OFFSET`, each of which starts at a block boundary."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self) -> int:
        return min(self._parts(), default=0)

    def end(self) -> int:
        start, part = max(self._parts().items(), default=(0, None))
        return start + part.stat().st_size if part else 0

    def block(self, offset: int) -> bytes:
        start, part = max(pair for pair in self._parts().items() if pair[0] <= offset)
        with part.open("rb") as file:
            file.seek(offset - start)
            return file.read(BLOCK_BYTES)

    def _parts(self) -> dict[int, Path]:
        paths = self._path.parent.glob(f"{self._path.name}*")
        return {int(path.name.removeprefix(self._path.name)[1:] or 0): path for path in paths}


class RecordCopy:
    """`folder` is the attempt's folder on this worker. Its `record` subfolder comes from the control node."""

    def __init__(self, store: Store, folder: Path, attempt: int, worker: int, bundle: Path | None) -> None:
        self._store, self._folder, self._bundle = store, folder, bundle
        self._attempt, self._worker = attempt, worker
        self._is_open = False
        self._ends = {"log": 0, **({"events.jsonl": 0} if worker == 0 else {})}
        self._log_blocks: list[int] = []

    def open(self, run_id: str, claim: Callable[[Store, str], bool]) -> bool:
        """Return whether the storage folder is this run's. Call this each time, since a claim can expire."""
        store, is_first = self._store, self._worker == 0
        is_ours = owner_of(store) == run_id or (is_first and claim(store, run_id))
        if is_ours and is_first and not self._is_open:
            if self._attempt == 1 and recorded_run(store) != run_id:
                self._clear_earlier_run()
            self._store_record()
        # Other workers wait for the record, since worker 0 may clear the folder until it stores that.
        self._is_open = is_ours and (is_first or self._is_open or recorded_run(store) == run_id)
        return self._is_open

    def update(self) -> bytes:
        """Upload what is new, and return the runner's state as it was stored."""
        # Read the state first and store it last, so that a stored verdict means that the files are complete.
        state = (self._folder / "state.json").read_bytes()
        for name in self._ends:
            self._store_blocks(name)
        self._store.write(self._name("state.json"), state)
        return state

    def _clear_earlier_run(self) -> None:
        """Remove the files of an earlier run of this name that ended before it saved."""
        store, events = self._store, NewEvents(self._folder / "events.jsonl")
        has_started = any(event["event"] == "start" for event in events)
        for name in filter(PODCTL_FILE.fullmatch, [*store.sizes(RECORD), *store.sizes(TENSORBOARD)]):
            if not (has_started and name.startswith(SAVED_STEPS)):  # The trainer writes these itself.
                store.remove(name)

    def _store_record(self) -> None:
        store = self._store
        # The bundle goes first, so that whoever finds the record finds that too.
        if self._bundle:
            name = record_folder.bundle_name(self._bundle.name)
            if name not in store.sizes(name.rpartition("/")[0]):
                store.write(name, _zipped(self._bundle))
        for path in sorted(self._folder.glob(f"{RECORD}/**/*.json")):
            store.write(str(path.relative_to(self._folder)), path.read_bytes())

    def _store_blocks(self, name: str) -> None:
        file, is_log = _GrowingFile(self._folder / name), name == "log"
        end = file.end()
        first = self._ends[name] // BLOCK_BYTES
        if is_log:
            first = max(first, (end - 1) // BLOCK_BYTES - _LOG_BLOCKS + 1)
        for offset in range(first * BLOCK_BYTES, end if end > self._ends[name] else 0, BLOCK_BYTES):
            block = file.block(offset)
            self._store.grow(f"{self._name(name)}.{offset}", block)
            self._ends[name] = offset + len(block)
            if is_log and offset not in self._log_blocks:
                self._log_blocks.append(offset)
        while len(self._log_blocks) > _LOG_BLOCKS:
            self._store.remove(f"{self._name('log')}.{self._log_blocks.pop(0)}")

    def _name(self, file: str) -> str:
        return record_folder.worker_name(self._attempt, self._worker, file)


def complete_record(store: Store, folder: Path) -> None:
    """Store what the run's folder lacks of an ended attempt on this worker, with all of its log."""
    attempt, worker = (int(path.name.partition("-")[2]) for path in (folder.parent, folder))
    sizes = store.sizes(RECORD)
    for path in sorted(folder.glob(f"{RECORD}/**/*.json")):
        if (name := str(path.relative_to(folder))) not in sizes:
            store.write(name, path.read_bytes())
    for kind in ("log", "events.jsonl") if worker == 0 else ("log",):
        file = _GrowingFile(folder / kind)
        for offset in range(file.start(), file.end(), BLOCK_BYTES):
            name = f"{record_folder.worker_name(attempt, worker, kind)}.{offset}"
            if sizes.get(name, 0) < min(file.end() - offset, BLOCK_BYTES):
                store.grow(name, file.block(offset))
    if (state := folder / "state.json").is_file():
        name = record_folder.worker_name(attempt, worker, state.name)
        if not parse_state(store.read(name), name).get("verdict"):
            store.write(name, state.read_bytes())


def _zipped(folder: Path) -> bytes:
    archive = io.BytesIO()
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.relative_to(folder).parts)
    archives.pack({str(path.relative_to(folder)): path for path in paths}, archive, compress=True)
    return archive.getvalue()
