"""Pass a run's notifications to its hooks, in order, without ever holding up the runner."""

from __future__ import annotations

import queue
import threading

from ..protocol.orders import AttemptOrders
from . import hooks


class Notifier:
    def __init__(self, orders: AttemptOrders) -> None:
        self._orders = orders
        self._waiting: queue.Queue[hooks.Notification] = queue.Queue()
        self._thread: threading.Thread | None = None
        self.problems: list[str] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting.unfinished_tasks

    def tell(self, event: str, step: int, restarts: int, cause: str | None) -> None:
        orders = self._orders
        if orders["webhook"] or orders["notify"]:
            restarts += orders["earlier"]["restarts"]
            self._waiting.put(hooks.notification(event, orders["run"], orders["pod"], step, restarts, cause))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            self.problems += hooks.tell(self._orders["webhook"], self._orders["notify"], self._waiting.get())
            self._waiting.task_done()
