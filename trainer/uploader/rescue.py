"""Copy what runs have only on this worker to storage, and bring a program's files back on a new pod.

`python -m trainer.uploader.rescue save STORAGE` reads the runs' outputs as JSON, and prints where they went.
`python -m trainer.uploader.rescue restore PLACE WORKER FOLDER` fetches the files that FOLDER lacks.
`python -m trainer.uploader.rescue is-free PLACE RUN_ID` prints whether a program's files may go to PLACE.
"""

import functools
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from trainer.spec.errors import UserError, WorkError
from trainer.spec.faults import with_retries
from trainer.spec.storage.checkpoint_files import COMMIT_MARK, FROZEN
from trainer.spec.storage.claim import claim_for, is_free_for, owner_of
from trainer.spec.storage.record_folder import RECORD, rescue_places, rescued_files
from trainer.spec.storage.store import Store, open_store
from trainer.uploader.record import complete_record

T = TypeVar("T")

_COPIES_AT_ONCE = 8


def save(storage: str, run: Mapping[str, Any]) -> str:
    """Copy a run's files and record, and return their folder. `run` is podctl's `RunOutputs`."""
    place = _place_for(run, storage)
    store = open_store(place)
    # A checkpoint is complete once it has its commit mark, so upload the marks last: that of the frozen
    # weights before any step's, and an item's before its checkpoint's.
    marks = sorted(name for name in run["files"] if name.endswith(f"/{COMMIT_MARK}"))

    def upload(name: str) -> None:
        _retry_forever(lambda: store.upload(name, Path(run["files"][name])))

    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(upload, sorted(set(run["files"]) - set(marks))))
    for mark in sorted(marks, key=lambda name: (-name.count("/"), name.split("/")[-2] != FROZEN)):
        upload(mark)
    for attempt in reversed(run["attempts"]):
        _retry_forever(functools.partial(complete_record, store, Path(attempt)))
    return place


def restore(store: Store, worker: int, folder: Path) -> None:
    prefix = rescued_files(worker)
    for name in _retry_forever(lambda: store.sizes(prefix)):
        within = Path(name).relative_to(prefix)
        if ".." not in within.parts and not os.path.lexists(folder / within):
            _retry_forever(functools.partial(store.download, name, folder / within))


def _place_for(run: Mapping[str, Any], storage: str) -> str:
    """Claim the run's own folder or, if it has none that outlives the pod, a free one in `storage`."""

    def take(store: Store) -> bool:
        owner = owner_of(store)
        if owner is None and (place in run["places"] or all(n.startswith(RECORD) for n in store.sizes(""))):
            return claim_for(store, run["id"]) or owner_of(store) == run["id"]
        return owner == run["id"]

    for place in (*run["places"], *rescue_places(storage, run["name"], run["id"])):
        if _retry_forever(functools.partial(take, open_store(place))):
            return place
    raise WorkError(f"{place} holds another run's files.")


def _retry_forever(action: Callable[[], T]) -> T:
    """There is no time limit, because the pod is not deleted until this has succeeded."""
    return with_retries(action, "the storage", seconds=math.inf)


def main(action: str, place: str, *arguments: str) -> None:
    place = os.path.expanduser(place)
    if action == "restore":
        restore(open_store(place), int(arguments[0]), Path(arguments[1]).expanduser())
    elif action == "is-free":
        print(json.dumps(is_free_for(open_store(place), arguments[0])))
    else:
        runs = [run for run in json.load(sys.stdin) if run["files"] or run["attempts"]]
        places = [(run, save(place, run)) for run in runs]
        print(json.dumps({run["name"]: place for run, place in places if run["files"]}))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(error.with_hint if isinstance(error, UserError) else f"{error}.")
