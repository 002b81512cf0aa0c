"""What a run keeps beside its checkpoints, which outlives its pod. See `docs/formats.md`."""

import io
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from podctl.remote.worker.rotating import RotatingFile
from podctl.runs.record import Attempt, Run
from podctl.runs.snapshot import Snapshot
from trainer.spec import record_folder
from trainer.spec.errors import WorkError
from trainer.spec.events import Event, read_events
from trainer.spec.record_folder import RUN, SAVED_STEPS, STOP, attempt_name, worker_name
from trainer.spec.store import Folder, Store

_READS_AT_ONCE = 8
_MOST_BUNDLE_BYTES = 8 << 30


def portable(run: Run) -> bytes:
    return run.model_copy(update={"found_at": None}).encode()


class RunFolder:
    """Any method may raise `UserError` or `OSError`."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.store: Store
        if place.startswith("gs://"):
            from podctl.runs.buckets import open_bucket

            self.store = open_bucket(place)
        else:
            self.store = Folder(Path(os.path.expanduser(place)))

    @classmethod
    def of(cls, run: Run) -> "RunFolder | None":
        """None if this machine does not have it: a path may name something else here, or nothing."""
        for place in filter(None, [run.found_at, run.place]):
            folder = cls(place)
            if (record := folder.record()) and record.id == run.id:
                return folder
        return None

    def record(self) -> Run | None:
        content = self.store.read(RUN)
        return None if content is None else Run.decode(content, f"{self.place}/{RUN}")

    def put_record(self, run: Run) -> None:
        self.store.write(RUN, portable(run))

    def final(self, attempt: Attempt) -> Snapshot | None:
        content = self.store.read(name := f"{attempt_name(attempt.number)}/final.json")
        return None if content is None else Snapshot.decode(content, f"{self.place}/{name}")

    def put_final(self, attempt: Attempt, final: Snapshot) -> None:
        self.store.write(f"{attempt_name(attempt.number)}/final.json", final.encode())

    def states(self, attempt: Attempt) -> dict[int, dict[str, Any]]:
        """As each runner last uploaded it."""

        def read(worker: int) -> Any:
            content = self.store.read(name := worker_name(attempt.number, worker, "state.json"))
            return None if content is None else _parse_state(content, f"{self.place}/{name}")

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            states = list(pool.map(read, range(attempt.workers)))
        return {worker: state for worker, state in enumerate(states) if state}

    def copy(self, attempt: Attempt, name: str, copies: dict[int, RotatingFile]) -> None:
        """Add to each worker's copy whatever it lacks at its end."""
        sizes = self.store.sizes(attempt_name(attempt.number))

        def copy_one(worker: int) -> None:
            prefix, copy = f"{worker_name(attempt.number, worker, name)}.", copies[worker]
            endings = [block.removeprefix(prefix) for block in sizes if block.startswith(prefix)]
            for start in sorted(map(int, filter(str.isdecimal, endings))):
                had = max(copy.end() - start, 0)
                if had < sizes[f"{prefix}{start}"]:
                    copy.write(start + had, (self.store.read(f"{prefix}{start}") or b"")[had:])

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            list(pool.map(copy_one, copies))

    def saved_steps(self, wanted: Collection[int]) -> Iterator[Event]:
        """Each checkpoint is stored with the metrics of the steps since the one before."""
        names = (re.fullmatch(r".*/([0-9]+)\.jsonl", name) for name in self.store.sizes(SAVED_STEPS))
        missing = set(wanted)
        for step in sorted(int(match[1]) for match in names if match):
            if missing and min(missing) <= step:
                content = self.store.read(record_folder.saved_steps_name(step)) or b""
                events = list(read_events(io.BytesIO(content)))
                yield from (event for event in events if event["step"] in missing)
                missing -= {event["step"] for event in events}

    def stopped_attempt(self) -> int:
        content = (self.store.read(STOP) or b"").strip()
        return int(content) if content.isdigit() else 0

    def unpack_bundle(self, name: str, folder: Path) -> bool:
        content = self.store.read(archive := record_folder.bundle_name(name))
        if content is None:
            return False
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as zipped:
                if sum(member.file_size for member in zipped.infolist()) > _MOST_BUNDLE_BYTES:
                    raise zipfile.BadZipFile(f"it holds over {_MOST_BUNDLE_BYTES >> 30} GiB")
                zipped.extractall(folder)
        except Exception as error:  # Each codec has errors of its own.
            raise WorkError(f"Cannot unpack {self.place}/{archive}: {error}.") from None
        return True


def _parse_state(content: bytes, place: str) -> Any:
    try:
        state = json.loads(content)
        if state["time"] >= 0 and isinstance(state["latest"], dict):
            return state
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise WorkError(f"{place} is damaged.", hint="Move it away.")
