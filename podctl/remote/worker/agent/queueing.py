"""The control node's view of the pod's queue."""

from __future__ import annotations

from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.facts import QueueFacts
from ..system import machine, pod_queue


@implements(calls.list_queue)
def list_queue() -> QueueFacts:
    # In this order, so that a run which starts meanwhile is not missed.
    waiting, holder = list(pod_queue.waiting()), machine.reserved_by()
    return {"holder": holder, "waiting": waiting}


@implements(calls.move_in_queue)
def move_in_queue(folder: str, rank: float) -> bool:
    return pod_queue.move(folder, rank)
