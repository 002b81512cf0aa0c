"""Keep a copy of the run's record, state, events and log tails beside its checkpoints."""

import io
import json
import zipfile
from pathlib import Path

from trainer.spec.storage import record_folder
from trainer.spec.storage.claim import claim_if_free, read_claim
from trainer.spec.storage.record_folder import BLOCK_BYTES, OWN_NAME, RECORD, RUN, SAVED_STEPS, TENSORBOARD
from trainer.spec.storage.store import Store
from trainer.uploader.blocks import GrowingFile, NewEvents

_LOG_BLOCKS = 4


class RecordCopy:
    """`folder` is the attempt's, on this worker. Its `record` holds what the control node wants stored."""

    def __init__(self, store: Store, folder: Path, attempt: int, worker: int, bundle: Path) -> None:
        self._store, self._folder, self._bundle = store, folder, bundle
        self._attempt, self._worker = attempt, worker
        self._is_open = False
        self._ends = {"log": 0, **({"events.jsonl": 0} if worker == 0 else {})}
        self._log_blocks: list[int] = []

    def open(self, run_id: str) -> bool:
        """False while the place is, or may be, another run's. Asked each time, since a claim can lapse."""
        store, is_first = self._store, self._worker == 0
        if stated := read_claim(store):
            is_ours = stated.run == run_id
        else:
            is_ours = self._stored_id() == run_id or (is_first and claim_if_free(store, run_id))
        if is_ours and is_first and not self._is_open:
            if self._attempt == 1 and self._stored_id() != run_id:
                self._clear_earlier_run()
            self._store_record()
        # The others wait for the record, before which worker 0 might still clear their files away.
        self._is_open = is_ours and (is_first or self._is_open or self._stored_id() == run_id)
        return self._is_open

    def update(self) -> bytes:
        """Returns the runner's state, as stored."""
        # Read first and written last, so that a stored verdict vouches for the files.
        state = (self._folder / "state.json").read_bytes()
        for name in self._ends:
            self._store_blocks(name)
        self._store.write(self._name("state.json"), state)
        return state

    def _stored_id(self) -> str | None:
        try:
            return str(json.loads(self._store.read(RUN) or b"")["id"])
        except (ValueError, KeyError, TypeError):
            return None

    def _clear_earlier_run(self) -> None:
        """What one of this name left that ended before it saved."""
        store, events = self._store, NewEvents(self._folder / "events.jsonl")
        has_started = any(event["event"] == "start" for event in events)
        for name in filter(OWN_NAME.fullmatch, [*store.sizes(RECORD), *store.sizes(TENSORBOARD)]):
            if not (has_started and name.startswith(SAVED_STEPS)):  # which the trainer writes itself
                store.remove(name)

    def _store_record(self) -> None:
        store = self._store
        for path in sorted(self._folder.glob(f"{RECORD}/**/*.json")):
            store.write(str(path.relative_to(self._folder)), path.read_bytes())
        name = record_folder.bundle_name(self._bundle.name)
        if name not in store.sizes(name.rpartition("/")[0]):
            store.write(name, _zipped(self._bundle))

    def _store_blocks(self, name: str) -> None:
        file, is_log = GrowingFile(self._folder / name), name == "log"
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


def _zipped(folder: Path) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(
        archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as zipped:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                zipped.write(path, path.relative_to(folder))
    return archive.getvalue()
