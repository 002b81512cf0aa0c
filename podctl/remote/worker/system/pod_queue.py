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
from typing import Any, Iterator

from ..protocol.facts import Waiting
from ..protocol.orders import TurnOrders
from . import disk, machine

_VERSION = 2
_DELETION, _RESCUE, _PAUSE, _EXPECTED = ".deletion", ".rescue", ".pause", ".expected"
_SECONDS_TO_PAUSE = 180  # Google gives at most 120 s of notice.
_SECONDS_TO_EXPECT = 900  # The next run may first have to install its environment.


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
        with contextlib.suppress(FileNotFoundError):
            if disk.is_locked(path):
                yield _read_ticket(rank, folder, path)


def _read_ticket(rank: float, folder: str, path: Path) -> Waiting:
    """If a live runner's ticket is damaged or of a later version, its name alone keeps the runner's place."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        fields = json.loads(path.read_bytes())
        if fields["version"] in (1, _VERSION):
            # A ticket of version 1 names one folder, or none.
            after = [fields["after"]] if isinstance(fields["after"], str) else fields["after"] or []
            return Waiting(run=fields["run"], folder=folder, rank=rank, after=after, since=fields["since"])
    run = folder.rpartition("-")[0]
    return Waiting(run=run, folder=folder, rank=rank, after=[], since=path.stat().st_mtime)


def is_next(folder: str) -> bool:
    """A run lets those pass whose final weights it starts from, wherever it has been moved."""
    if time.time() < (_kept(_PAUSE) or 0):
        return False
    for run in waiting():
        if not (run["after"] and any(other["folder"] in run["after"] for other in waiting())):
            return run["folder"] == folder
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


def pause() -> None:
    """After a notice of preemption. A run that started now would get no further than its start."""
    _keep(_PAUSE, time.time() + _SECONDS_TO_PAUSE)


def expect_another(is_expected: bool) -> None:
    """Note whether a command is about to queue a further run. The note lapses, since the command may die."""
    _keep(_EXPECTED, time.time() + _SECONDS_TO_EXPECT if is_expected else None)


def is_another_expected() -> bool:
    return time.time() < (_kept(_EXPECTED) or 0) and not any(waiting())


def order_deletion(addresses: list[str] | None) -> None:
    """Keep the order on worker 0, for whichever run leaves the queue empty. None takes it back."""
    _keep(_DELETION, addresses)


def ordered_deletion() -> list[str] | None:
    return _kept(_DELETION)


def keep_rescue_command(command: list[str]) -> None:
    """Keep it on every worker, since the run that leaves the queue empty may have none of its own."""
    _keep(_RESCUE, command)


def kept_rescue_command() -> list[str] | None:
    return _kept(_RESCUE)


def _keep(name: str, value: Any) -> None:
    with contextlib.suppress(OSError):
        if value:
            disk.write_atomically(_folder() / name, json.dumps(value).encode())
        else:
            (_folder() / name).unlink()


def _kept(name: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((_folder() / name).read_bytes())
    return None
