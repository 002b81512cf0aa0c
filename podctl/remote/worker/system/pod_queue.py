"""The pod's queue, which is a folder on worker 0 with a ticket for each waiting runner.

A ticket's name starts with its rank, so a move is a rename. Its runner holds a lock on it, so the ticket of a
runner that was killed is ignored.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, Iterator

from ..protocol.facts import QueuedRun
from ..protocol.orders import TurnOrders
from . import disk, machine

_VERSION = 2
_DELETION, _RESCUE, _PAUSE, _EXPECTED = ".deletion", ".rescue", ".pause", ".expected"
_SECONDS_TO_PAUSE = 180  # Google gives at most 120 s of notice.
_SECONDS_TO_EXPECT = 900  # The next run may first have to install its environment.


def _folder() -> Path:
    return disk.root() / "queue" / machine.name()


def _tickets() -> list[tuple[float, str, Path]]:
    """Return each ticket's rank, run folder and path in queue order, including those of dead runners."""
    tickets = []
    folder = _folder()
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            rank, _, run_folder = name.partition("_")
            with contextlib.suppress(ValueError):
                tickets.append((float(rank), run_folder, folder / name))
    return sorted(tickets)


def waiting() -> Iterator[QueuedRun]:
    for rank, folder, path in _tickets():
        with contextlib.suppress(FileNotFoundError):
            if disk.is_locked(path):
                yield _read_ticket(rank, folder, path)


def _read_ticket(rank: float, folder: str, path: Path) -> QueuedRun:
    """A ticket that is damaged or of a later version keeps its runner's place, through its name alone."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        fields = json.loads(path.read_bytes())
        if fields["version"] in (1, _VERSION):
            # A ticket of version 1 names one folder, or none.
            after = [fields["after"]] if isinstance(fields["after"], str) else fields["after"] or []
            return QueuedRun(run=fields["run"], folder=folder, rank=rank, after=after, since=fields["since"])
    run = folder.rpartition("-")[0]
    return QueuedRun(run=run, folder=folder, rank=rank, after=[], since=path.stat().st_mtime)


def is_next(folder: str) -> bool:
    """Return whether this run is first among those that do not depend on another waiting run."""
    if time.time() < (_read_note(_PAUSE) or 0):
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
        self.folder, self._rank = folder, orders["rank"]
        draft = _folder() / f".{os.urandom(8).hex()}"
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
    """Hold the queue after a preemption notice, since a run that started now would soon be killed."""
    _write_note(_PAUSE, time.time() + _SECONDS_TO_PAUSE)


def expect_another(is_expected: bool) -> None:
    """Note whether a command is about to queue another run. The note expires, since the command may die."""
    _write_note(_EXPECTED, time.time() + _SECONDS_TO_EXPECT if is_expected else None)


def is_another_expected() -> bool:
    return time.time() < (_read_note(_EXPECTED) or 0) and not any(waiting())


def order_deletion(addresses: list[str] | None) -> None:
    """Store the order on worker 0, for whichever run leaves the queue empty. None cancels it."""
    _write_note(_DELETION, addresses)


def ordered_deletion() -> list[str] | None:
    return _read_note(_DELETION)


def store_rescue_command(command: list[str]) -> None:
    """Store this on every worker, since the run that leaves the queue empty may not have one."""
    _write_note(_RESCUE, command)


def stored_rescue_command() -> list[str] | None:
    return _read_note(_RESCUE)


def _write_note(name: str, value: Any) -> None:
    with contextlib.suppress(OSError):
        if value:
            disk.write_atomically(_folder() / name, json.dumps(value).encode())
        else:
            (_folder() / name).unlink()


def _read_note(name: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((_folder() / name).read_bytes())
    return None
