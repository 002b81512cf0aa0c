"""Copy outputs to storage and delete the pod, for `--on-finish delete`. A spot pod only copies."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Callable, Mapping

from ..files.outputs import rescue
from ..protocol.errors import Refusal
from ..protocol.orders import Orders
from ..protocol.verdict import Verdict
from ..system import pod_queue
from .cloud_vm import delete_pod
from .log import Log
from .turn import Turn

_HEARTBEAT_SECONDS = 0.5


def copy_outputs(orders: Orders, log: Log, meanwhile: Callable[[], None], *, of_all_runs: bool) -> str | None:
    """Copy this run's outputs to its storage, or those of all runs. Return what went wrong, or None."""
    only = None if of_all_runs else Path.cwd().parents[1].name
    command = orders["rescue"] or pod_queue.stored_rescue_command()
    try:
        if not command:
            raise Refusal("It no longer has the command for that.")
        places = rescue(command, orders["worker"], orders["workers"], only, meanwhile)
    except (Refusal, OSError) as error:
        problem = error.message if isinstance(error, Refusal) else f"{error}."
        log.say(f"warning: cannot copy this worker's files to the storage. {problem}")
        return problem
    for run, place in places.items():
        log.say(f"the files that {run} had only on this worker are now in {place}.")
    return None


def delete_pod_unless_needed(
    orders: Orders,
    turn: Turn,
    ended: Verdict,
    copies: Mapping[int, str | None],
    log: Log,
    send_heartbeat: Callable[[], None],
) -> str | None:
    """Delete the pod after its last run, and return what prevented that.

    `copies` has what went wrong on each worker that has reported on its outputs.
    """
    if pod_queue.is_another_expected():
        log.say("the pod waits for the next run to be queued before it is deleted.")
    while pod_queue.is_another_expected():
        send_heartbeat()
        time.sleep(_HEARTBEAT_SECONDS)
    if not turn.is_last(ended):  # A run may have been queued meanwhile.
        return None
    for worker in range(orders["workers"]):
        if problem := copies.get(worker, "Its runner did not report."):
            return f"worker {worker} could not copy its files to the storage, so the pod stays. {problem}"
    # Keep sending heartbeats during an API outage, or the runner would be killed as frozen.
    with ThreadPoolExecutor(1) as pool:
        deleting = pool.submit(delete_pod, turn.deletion_after(ended) or [], orders["metadata_server"])
        while wait([deleting], _HEARTBEAT_SECONDS).not_done:
            send_heartbeat()
    return deleting.result()
