"""A runner's reservation of its worker: waiting for it in the pod's queue, and releasing it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..protocol import verdict
from ..protocol.errors import Refusal
from ..protocol.orders import Orders
from ..protocol.state import VERSION
from ..system import disk, machine, pod_queue


class Turn:
    """Worker 0's runner reserves its worker once its run is next, and the others then reserve theirs."""

    def __init__(self, orders: Orders, busy_lock: int | None, folder: Path) -> None:
        self._orders, self.busy_lock = orders, busy_lock
        self.is_waiting = orders["turn"] is not None
        self.may_reserve = False
        self.is_next = False
        self._ticket = None
        if orders["turn"] and orders["worker"] == 0:
            if not (machine.reserved_by() or any(pod_queue.waiting())):
                pod_queue.order_deletion(None)  # Cancel any order left by an earlier queue.
            self._ticket = pod_queue.Ticket(orders["run"], folder.parents[1].name, orders["turn"])
        if orders["worker"] == 0:
            pod_queue.expect_another(orders["is_followed"])
        if deletion := orders["deletion"]:
            assert orders["rescue"] is not None
            pod_queue.store_rescue_command(orders["rescue"])
            if deletion["is_owed"] and orders["worker"] == 0:
                pod_queue.order_deletion(deletion["addresses"])

    @property
    def rank(self) -> float | None:
        return self._ticket.rank if self._ticket else None

    def take(self) -> bool:
        """Try to reserve the worker, and return whether this call got it."""
        if not self.may_reserve or self.busy_lock is not None:
            return False
        self.is_next = self._ticket is None or pod_queue.is_next(self._ticket.folder)
        if not (self.is_next and (held := machine.reserve(self._orders["run"]))):
            return False
        with held:
            self.busy_lock, self.is_next = os.dup(held.fileno()), False
        self.leave_queue()
        return True

    def leave_queue(self) -> None:
        if self._ticket:
            self._ticket.give_up()

    def failure_of_awaited_run(self) -> verdict.Verdict | None:
        """Return the verdict of the first run that this one depends on and that did not succeed."""
        awaited = self._orders["turn"]["after"] if self._orders["turn"] and self._ticket else []
        return next(filter(None, map(self._failure_of, awaited)), None)

    @staticmethod
    def _failure_of(after: str) -> verdict.Verdict | None:
        ending: verdict.Verdict | None = None
        paths = (disk.root() / "runs" / after).glob("attempt-*/worker-0/state.json")
        # A state of a later version counts as a lost run, after which the pod is never deleted.
        with contextlib.suppress(OSError, ValueError, Refusal):
            latest = max(paths, key=lambda path: int(path.parents[1].name.partition("-")[2]))
            ending = disk.read_versioned(latest, VERSION).get("verdict")
        ending = ending or verdict.failure(None, is_lost=True)
        message = (
            f"did not start, since the run that it waited for, {after.rpartition('-')[0]}, did not succeed."
        )
        kind = verdict.LOST if ending.get("is_lost") else verdict.FAILED
        ending["culprit"] = verdict.outcome(None, kind, message, is_final=kind == verdict.FAILED)
        return None if ending["state"] == "succeeded" else ending

    def release(self, ended: verdict.Verdict) -> None:
        """Release the worker. Call this once the program is gone, without waiting for the last uploads."""
        self.leave_queue()
        if self.busy_lock is None:
            return
        if self._orders["worker"] == 0 and not self.is_waiting:
            pod_queue.order_deletion(self.deletion_after(ended))
            if ended["is_preempted"]:
                pod_queue.pause()
        os.close(self.busy_lock)
        self.busy_lock, self.may_reserve = None, False

    def deletion_after(self, ended: verdict.Verdict) -> list[str] | None:
        """Return the URLs from `--on-finish delete` of this or an earlier run. A stop cancels the order."""
        if ended["state"] == "succeeded" and self._orders["deletion"]:
            return self._orders["deletion"]["addresses"]
        is_cancelled = ended["state"] == "stopped" and not self.is_waiting
        return None if is_cancelled else pod_queue.ordered_deletion()

    def is_last(self, ended: verdict.Verdict) -> bool:
        """Return whether the pod is to be deleted after this run. Only worker 0 may call this."""
        own_folder = self._ticket.folder if self._ticket else None
        has_queue = any(run["folder"] != own_folder for run in pod_queue.waiting())
        is_taken = self.busy_lock is None and machine.reserved_by()
        return not (ended["is_lost"] or has_queue or is_taken) and bool(self.deletion_after(ended))
