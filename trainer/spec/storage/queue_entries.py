"""A copy of a pod's queue. It is stored beside the runs' folders, so it outlives the pod."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from trainer.spec.errors import FinalError
from trainer.spec.storage.store import Store
from trainer.spec.stored import parse_versioned

_VERSION = 1


def _folder(pod: str) -> str:
    return f".queues/{pod.replace(':', '+')}"


def entry_name(pod: str, run: str) -> str:
    return f"{_folder(pod)}/{run}.json"


class QueueEntry:
    """One run's entry. `store` is opened on the parent of the run's folder."""

    def __init__(self, store: Store, pod: str, run: str, run_id: str) -> None:
        self._store, self._name, self._id = store, entry_name(pod, run), run_id
        self._rank: float | None = None

    def update(self, state: Mapping[str, Any]) -> None:
        """Mirror the state of worker 0's runner. The entry stays for as long as the run may be recovered.

        It also stays if the run left the pod's deletion to later runs, so that a watcher learns of that.
        """
        verdict, rank = state["verdict"], state["rank"]
        if rank is not None and self._rank is None:
            _read(self._store, self._name)  # This refuses to replace an entry of a later version.
        if rank is not None and verdict and not (verdict["is_lost"] or state["leaves_deletion"]):
            self._store.remove(self._name)
        elif rank != self._rank:
            self._store.write(
                self._name, json.dumps({"version": _VERSION, "id": self._id, "rank": rank}).encode()
            )
            self._rank = rank


def read_entries(store: Store, pod: str, warn: Callable[[str], None]) -> dict[str, tuple[str, float]]:
    """Map each run's name to its id and rank. Skip entries that are damaged or of a later version."""
    entries = {}
    for name in store.sizes(_folder(pod)):
        try:
            match _read(store, name):
                case {"id": str(run_id), "rank": float(rank)} if math.isfinite(rank):
                    entries[name.rpartition("/")[2].removesuffix(".json")] = run_id, rank
        except FinalError as error:
            warn(f"warning: {error.with_hint}")
    return entries


def _read(store: Store, name: str) -> dict[str, Any]:
    return parse_versioned(store.read(name), _VERSION, f"The queue entry {name}")
