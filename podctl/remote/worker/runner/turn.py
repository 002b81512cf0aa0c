"""A runner's hold on its worker: waiting for it in the pod's queue, and passing it on."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from ..protocol import verdict
from ..protocol.orders import Orders
from ..system import disk, machine, pod_queue

_RUN_FOLDER = 1  # among the parents of an attempt's folder


class Turn:
    """Worker 0 decides: it takes its worker once its run is next, and the others then take theirs."""

    def __init__(self, orders: Orders, busy_lock: int | None, folder: Path) -> None:
        self._orders, self.busy_lock = orders, busy_lock
        self.is_waiting = orders["turn"] is not None
        self.is_called = False  # It may take its worker as soon as it can.
        self.is_next = False
        self._ticket = None
        if orders["turn"] and orders["worker"] == 0:
            if not (machine.reserved_by() or any(pod_queue.waiting())):
                pod_queue.order_deletion(None)  # of a queue that has long ended
            self._ticket = pod_queue.Ticket(orders["run"], folder.parents[_RUN_FOLDER].name, orders["turn"])

    @property
    def rank(self) -> float | None:
        return self._ticket.rank if self._ticket else None

    def take(self) -> bool:
        """Whether it has just got its worker."""
        if not self.is_called or self.busy_lock is not None:
            return False
        self.is_next = self._ticket is None or pod_queue.is_next(self._ticket.folder)
        if not (self.is_next and (held := machine.reserve(self._orders["run"]))):
            return False
        with held:
            self.busy_lock, self.is_next = os.dup(held.fileno()), False
        if self._ticket:
            self._ticket.give_up()
        return True

    def end_of_stage_before(self) -> verdict.Verdict | None:
        """If this run follows one that has not succeeded."""
        after = self._orders["turn"] and self._orders["turn"]["after"]
        if not (after and self._ticket):
            return None
        ending: verdict.Verdict | None = None
        paths = (disk.root() / "runs" / after).glob("attempt-*/worker-0/state.json")
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            latest = max(paths, key=lambda path: int(path.parents[1].name.partition("-")[2]))
            ending = json.loads(latest.read_bytes())["verdict"]
        ending = ending or {"state": "failed", "culprit": None, "is_lost": True}
        message = f"did not start, since the stage before it, {after.rpartition('-')[0]}, did not succeed."
        kind = verdict.LOST if ending["is_lost"] else verdict.FAILED
        ending["culprit"] = verdict.outcome(None, kind, message, is_final=not ending["is_lost"])
        return None if ending["state"] == "succeeded" else ending

    def pass_on(self, ended: verdict.Verdict) -> None:
        """Once the program is gone. The next run need not wait for this one's last uploads."""
        if self._ticket:
            self._ticket.give_up()
        if self.busy_lock is None:
            return
        if self._orders["worker"] == 0 and not self.is_waiting:
            if ended["state"] == "succeeded" and self._orders["deletions"]:
                pod_queue.order_deletion(self._orders["deletions"])
            elif ended["state"] == "stopped" or self._orders["is_saved_on_pod"]:
                pod_queue.order_deletion(None)
        os.close(self.busy_lock)
        self.busy_lock, self.is_called = None, False

    def deletion_that_is_due(self, ended: verdict.Verdict) -> list[str] | None:
        """From `--on-finish delete`, of this run or one before it, if the queue is now empty."""
        if ended["is_lost"] or machine.reserved_by() or any(pod_queue.waiting()):
            return None
        own = self._orders["deletions"] if ended["state"] == "succeeded" else None
        return own or (pod_queue.ordered_deletion() if self._ticket else None)
