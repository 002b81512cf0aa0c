"""A runner's hold on its worker: waiting for it in the pod's queue, and passing it on."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from ..protocol import verdict
from ..protocol.orders import Orders
from ..protocol.state import VERSION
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
        if orders["worker"] == 0:
            pod_queue.expect_another(orders["is_followed"])
        if deletion := orders["deletion"]:
            assert orders["rescue"] is not None
            pod_queue.keep_rescue_command(orders["rescue"])
            if deletion["is_owed"] and orders["worker"] == 0:
                pod_queue.order_deletion(deletion["addresses"])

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
        self.leave_queue()
        return True

    def leave_queue(self) -> None:
        if self._ticket:
            self._ticket.give_up()

    def failure_of_awaited_run(self) -> verdict.Verdict | None:
        """How the first of the runs that this one waits for ended, among those that have not succeeded."""
        awaited = self._orders["turn"]["after"] if self._orders["turn"] and self._ticket else []
        return next(filter(None, map(self._failure_of, awaited)), None)

    @staticmethod
    def _failure_of(after: str) -> verdict.Verdict | None:
        ending: verdict.Verdict | None = None
        paths = (disk.root() / "runs" / after).glob("attempt-*/worker-0/state.json")
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            latest = max(paths, key=lambda path: int(path.parents[1].name.partition("-")[2]))
            state = json.loads(latest.read_bytes())
            # A later version's verdict counts as a loss, after which the pod is never deleted.
            ending = state["verdict"] if state["version"] <= VERSION else None
        ending = ending or verdict.failure(None, is_lost=True)
        message = (
            f"did not start, since the run that it waited for, {after.rpartition('-')[0]}, did not succeed."
        )
        kind = verdict.LOST if ending.get("is_lost") else verdict.FAILED
        ending["culprit"] = verdict.outcome(None, kind, message, is_final=kind == verdict.FAILED)
        return None if ending["state"] == "succeeded" else ending

    def pass_on(self, ended: verdict.Verdict) -> None:
        """Once the program is gone. The next run need not wait for this one's last uploads."""
        self.leave_queue()
        if self.busy_lock is None:
            return
        if self._orders["worker"] == 0 and not self.is_waiting:
            pod_queue.order_deletion(self.deletion_after(ended))
            if ended["is_preempted"]:
                pod_queue.pause()
        os.close(self.busy_lock)
        self.busy_lock, self.is_called = None, False

    def deletion_after(self, ended: verdict.Verdict) -> list[str] | None:
        """The addresses from `--on-finish delete`, of this run or one before it. A stop takes them back."""
        if ended["state"] == "succeeded" and self._orders["deletion"]:
            return self._orders["deletion"]["addresses"]
        is_taken_back = ended["state"] == "stopped" and not self.is_waiting
        return None if is_taken_back else pod_queue.ordered_deletion()

    def is_last(self, ended: verdict.Verdict) -> bool:
        """On worker 0: whether the pod is to be deleted, now that this run has ended."""
        own_folder = self._ticket and self._ticket.folder
        is_pod_wanted = any(each["folder"] != own_folder for each in pod_queue.waiting()) or (
            self.busy_lock is None and machine.reserved_by()
        )
        return not (ended["is_lost"] or is_pod_wanted) and bool(self.deletion_after(ended))
