"""Keep a checkpoint for another run that starts from it. See `docs/formats.md`.

A pin lies beside the parent's folder and not in it, so that a branch changes nothing of its parent.
Its name says what it keeps. A pin of a later version may keep more, so reading, replacing or removing one
raises an error, after which no caller deletes a checkpoint.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from trainer.spec.storage.store import Store, open_store, storage_of
from trainer.spec.stored import parse_versioned

PINS = ".pins"
FINAL = "final"  # In a checkpoint's path, this stands for the last step of a run that is still going.
_VERSION = 1
_NEWEST = "newest"


class Pin(NamedTuple):
    place: str  # the parent's folder
    step: int | None  # None means the newest checkpoint, which retention never removes.
    holder: str  # the name of the run that needs the checkpoint

    @property
    def storage(self) -> str:
        return os.path.expanduser(storage_of(self.place))

    @property
    def name(self) -> str:
        """The pin's path within `storage`."""
        step = _NEWEST if self.step is None else self.step
        return f"{PINS}/{self.place.rpartition('/')[2]}/{step}.{self.holder}"

    def write(self) -> None:
        store = open_store(self.storage)
        _check_version(store, self.name)
        store.write(self.name, json.dumps({"version": _VERSION}).encode())

    def remove(self, opener: Callable[[str], Store] = open_store) -> None:
        store = opener(self.storage)
        _check_version(store, self.name)
        store.remove(self.name)


def split_checkpoint(path: str) -> tuple[str, int | None]:
    """Return the run's folder, and the step if the path names one."""
    folder, _, step = path.rstrip("/").rpartition("/")
    if step == FINAL:
        return folder, None
    return (folder, int(step)) if step.isdecimal() else (path.rstrip("/"), None)


def pins_on(place: str, opener: Callable[[str], Store] = open_store) -> list[Pin]:
    store = opener(os.path.expanduser(storage_of(place)))
    names = list(store.sizes(f"{PINS}/{place.rpartition('/')[2]}"))
    for name in names:
        _check_version(store, name)
    return pins_among(place, names)


def pins_among(place: str, names: list[str]) -> list[Pin]:
    matches = (re.fullmatch(rf"(?:(\d+)|{_NEWEST})\.(.+)", name.rpartition("/")[2]) for name in names)
    return [Pin(place, int(match[1]) if match[1] else None, match[2]) for match in matches if match]


def _check_version(store: Store, name: str) -> None:
    """A damaged or unreadable pin passes, and still keeps the checkpoint that it names."""
    with contextlib.suppress(PermissionError):
        parse_versioned(store.read(name), _VERSION, f"The pin {name}")
