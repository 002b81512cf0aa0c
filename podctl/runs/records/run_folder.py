"""Read what a run keeps beside its checkpoints, and find the run that a folder holds.

The folder outlives the pod. See `docs/formats.md`.
"""

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from podctl.home import NAME_PATTERN, DamagedFile
from podctl.remote.worker.files.rotating import RotatingFile
from podctl.remote.worker.protocol.state import RunnerState
from podctl.runs.records.record import Attempt, Run, readable_runs, runs_on_machines_of
from podctl.runs.records.runner_state import is_valid_state
from podctl.runs.records.secrets import without_secrets
from podctl.runs.records.snapshot import FINAL, Snapshot
from trainer.spec.errors import RequestError, UserError
from trainer.spec.events import Event, read_events
from trainer.spec.storage import pins, record_folder
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.record_folder import RUN, SAVED_STEPS, STOP, attempt_name, worker_name
from trainer.spec.storage.store import Folder, Store
from trainer.spec.tasks import frozen_model_settings

_READS_AT_ONCE = 8


def encode_for_storage(run: Run) -> bytes:
    """Encode the record for the run's folder, without secrets or this machine's `found_at`."""
    attempts = list(map(without_secrets, run.attempts))
    return run.model_copy(update={"found_at": None, "attempts": attempts}).encode()


class RunFolder:
    """Any method may raise `UserError` or `OSError`."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.store: Store
        if place.startswith("gs://"):
            from podctl.pods.gcp.buckets import open_bucket

            self.store = open_bucket(place)
        else:
            self.store = Folder(Path(os.path.expanduser(place)))

    @classmethod
    def of(cls, run: Run) -> "RunFolder | None":
        """Return None if this machine lacks the run's folder. Its path may name something else here."""
        for place in itertools.chain(filter(None, [run.found_at, run.place]), _rescue_places(run)):
            folder = cls(place)
            try:
                owner = record.id if (record := folder.record()) else None
            except DamagedFile:
                DamagedFile(f"{place}/{RUN}", "A resume writes it again.").warn()
                owner = owner_of(folder.store)
            if owner == run.id:
                return folder
        return None

    def record(self) -> Run | None:
        content = self.store.read(RUN)
        return None if content is None else Run.decode(content, f"{self.place}/{RUN}")

    def final(self, attempt: Attempt) -> Snapshot | None:
        content = self.store.read(name := f"{attempt_name(attempt.number)}/{FINAL}")
        try:
            return None if content is None else Snapshot.decode(content, f"{self.place}/{name}")
        except DamagedFile as damage:
            damage.warn()
            return None

    def uploaded_states(self, attempt: Attempt) -> dict[int, RunnerState]:
        def read(worker: int) -> RunnerState | None:
            content = self.store.read(name := worker_name(attempt.number, worker, "state.json"))
            return None if content is None else _parse_state(content, f"{self.place}/{name}")

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            states = list(pool.map(read, range(attempt.workers)))
        return {worker: state for worker, state in enumerate(states) if state}

    def has_verdict(self, attempt: Attempt) -> bool:
        return any(state.get("verdict") for state in self.uploaded_states(attempt).values())

    def copy(self, attempt: Attempt, name: str, copies: dict[int, RotatingFile]) -> None:
        """Append to each worker's local copy the bytes that it lacks."""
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

    def saved_steps(self, missing: Sequence[range]) -> Iterator[Event]:
        """Yield the events of the steps in `missing`. Each checkpoint has those since the previous one."""
        names = (re.fullmatch(r".*/([0-9]+)\.jsonl", name) for name in self.store.sizes(SAVED_STEPS))
        done = 0  # Every missing step up to this one has been yielded.
        for last in sorted(int(match[1]) for match in names if match):
            if gaps := [gap for gap in missing if gap.start <= last and gap.stop > done + 1]:
                name = record_folder.saved_steps_name(last)
                stored = read_events(io.BytesIO(self.store.read(name) or b""))
                events = [event for event in stored if type(event.get("step")) is int]
                if not any(event["step"] == last for event in events):
                    DamagedFile(f"{self.place}/{name}", "Its steps' metrics are lost. Delete it.").warn()
                for event in events:
                    if event["step"] > done and any(event["step"] in gap for gap in gaps):
                        yield event
            done = last

    def stopped_attempt(self) -> int:
        content = (self.store.read(STOP) or b"").strip()
        return int(content) if content.isdigit() else 0

    def fetch_rescued(self, worker: int, within: str, destination: Path) -> int:
        """Download a worker's rescued files that match the path `within`, and return their number."""
        prefix, count = record_folder.rescued_files(worker), 0
        for name in self.store.sizes(prefix):
            path = PurePosixPath(name).relative_to(prefix)
            is_wanted = not within or any(fnmatchcase(str(part), within) for part in (path, *path.parents))
            if is_wanted and ".." not in path.parts:
                self.store.download(name, destination / Path(*path.parts[within.count("/") :]))
                count += 1
        return count


def _rescue_places(run: Run) -> Iterator[str]:
    """Yield the folders to which a run that saves on its pod may be copied before the pod is deleted."""
    if not run.latest.machines or "://" in (run.place or "") or not run.may_write_to_pod:
        return
    from podctl.pods.registry import recall_pod

    deleting = [other for other in runs_on_machines_of(run) if other.latest.rules.on_finish == "delete"]
    storages = [other.latest.storage for other in deleting]
    storages.append(recall_pod(run.latest.pod_ref).settings.storage)
    for storage in dict.fromkeys(filter(None, storages)):
        yield from record_folder.rescue_places(storage, run.name, run.id)


def _parse_state(content: bytes, place: str) -> RunnerState | None:
    with contextlib.suppress(ValueError, RecursionError):
        if is_valid_state(state := json.loads(content), place) and "time" in state:
            return state
    DamagedFile(place, Snapshot.FIX).warn()
    return None


def run_at(place: str) -> Run | None:
    """Return the run that saves to `place`, from this machine's records or else from the folder's."""

    def last_at_place(runs: list[Run]) -> Run | None:
        return next((run for run in reversed(runs) if run.place and place in (run.place, run.found_at)), None)

    runs = readable_runs(named=place.rpartition("/")[2])
    if known := last_at_place(runs):
        return known
    with contextlib.suppress(RequestError, PermissionError):
        stored = RunFolder(place).record()
        if stored and NAME_PATTERN.fullmatch(stored.name):
            namesakes = readable_runs(named=stored.name)  # The folder may have been renamed.
            equal = (
                run for run in reversed(namesakes) if (run.id, run.attempts) == (stored.id, stored.attempts)
            )
            return last_at_place(namesakes) or next(equal, stored)
    # A worker reports a checkpoint's path with its own home in place of `~`.
    in_homes = (run for run in reversed(runs) if run.place and run.place.startswith("~/"))
    return next((run for run in in_homes if place.endswith(str(run.place)[1:])), None)


def rescued_place(run: Run) -> str | None:
    """Return the folder to which the run was copied from a cloud pod's disk before the pod's deletion."""
    attempt = run.latest
    if attempt.program or not (attempt.machines and run.may_write_to_pod) or "://" in str(run.place):
        return None
    with contextlib.suppress(UserError, OSError):
        folder = RunFolder.of(run.model_copy(update={"found_at": None}))
        if folder and folder.place != run.place and (copied := folder.record()):
            return folder.place if len(copied.attempts) == len(run.attempts) else None
    return None


def with_rescued_folder(run: Run) -> Run:
    rescued = None if run.found_at else rescued_place(run)
    return run.model_copy(update={"found_at": rescued}) if rescued else run


def is_same_place(first: str | None, second: str | None) -> bool:
    def resolved(place: str) -> str:
        return place if "://" in place else os.path.realpath(os.path.expanduser(place))

    return bool(first and second and resolved(first) == resolved(second))


def final_weights_places(settings: dict[str, object]) -> list[str]:
    """Return the folders of the runs whose final weights a recipe starts from."""
    places = []
    for model in (settings.get("model"), *frozen_model_settings(settings).values()):
        origin = str(model.get("from")) if isinstance(model, dict) else ""
        if origin.startswith("run:") and origin.endswith(f"/{pins.FINAL}"):
            places.append(origin.removeprefix("run:").removesuffix(f"/{pins.FINAL}"))
    return places


def awaited_names(run: Run) -> list[str]:
    """Name the runs that must succeed first: the previous stage, and any whose final weights it needs."""
    origins = [place.rpartition("/")[2] for place in final_weights_places(run.latest.settings)]
    return list(dict.fromkeys(filter(None, [run.follows, *origins])))
