"""The pod's queue, which is a folder on worker 0 with a ticket for each waiting runner.

A ticket's name starts with its rank, so a move is a rename. Its runner holds a lock on it, so one that
was killed holds up nobody.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Iterator

from ..protocol.facts import Waiting
from ..protocol.orders import TurnOrders
from . import disk, machine

_VERSION = 1
_DELETION = ".delete"


def _folder() -> Path:
    return disk.root() / "queue" / machine.name()


def _tickets() -> list[tuple[float, str, Path]]:
    """Each one's rank and run folder, in order, whether its runner lives or not."""
    found, folder = [], _folder()
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            rank, _, run_folder = name.partition("_")
            with contextlib.suppress(ValueError):
                found.append((float(rank), run_folder, folder / name))
    return sorted(found)


def waiting() -> Iterator[Waiting]:
    for rank, folder, path in _tickets():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if disk.is_locked(path):
                facts = json.loads(path.read_bytes())
                yield Waiting(
                    run=facts["run"], folder=folder, rank=rank, after=facts["after"], since=facts["since"]
                )


def is_next(folder: str) -> bool:
    """A stage lets the one before it pass."""
    for each in waiting():
        if not (each["after"] and any(other["folder"] == each["after"] for other in waiting())):
            return each["folder"] == folder
    return False


def move(folder: str, rank: float) -> bool:
    for _, owner, path in _tickets():
        if owner == folder and disk.is_locked(path):
            with contextlib.suppress(FileNotFoundError):
                path.rename(path.with_name(f"{rank!r}_{folder}"))
                return True
    return False


class Ticket:
    def __init__(self, run: str, folder: str, orders: TurnOrders) -> None:
        self.folder, self._rank, draft = folder, orders["rank"], _folder() / f".{os.urandom(8).hex()}"
        _remove_dead()
        held = disk.lock(draft, wait=True)
        assert held is not None
        json.dump({"version": _VERSION, "run": run, "after": orders["after"], "since": time.time()}, held)
        held.flush()
        self._held = held
        draft.rename(draft.with_name(f"{self._rank!r}_{folder}"))

    @property
    def rank(self) -> float:
        if not self._held.closed and not (_folder() / f"{self._rank!r}_{self.folder}").exists():
            self._rank = next((rank for rank, owner, _ in _tickets() if owner == self.folder), self._rank)
        return self._rank

    def give_up(self) -> None:
        self._rank = self.rank
        self._held.close()
        _remove_dead()


def _remove_dead() -> None:
    for _, _, path in _tickets():
        if not disk.is_locked(path):
            path.unlink(missing_ok=True)


def order_deletion(addresses: list[str] | None) -> None:
    """For whichever run leaves the queue empty. None takes the order back."""
    with contextlib.suppress(OSError):
        if addresses:
            disk.write_atomically(_folder() / _DELETION, json.dumps(addresses).encode())
        else:
            (_folder() / _DELETION).unlink()


def ordered_deletion() -> list[str] | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return list(json.loads((_folder() / _DELETION).read_bytes()))
    return None
