"""One run or tool at a time has a pod's accelerators."""

import time
from collections.abc import Sequence

from podctl.pods.workers import Worker
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import WorkError

_SECONDS_TO_LET_GO = 10


def reserve(fleet: Fleet, pod: str, run: str) -> None:
    """The workers stay reserved until these connections close or the run that they start ends."""
    # Worker 0 first, so that of two launches at once, one gets the whole pod.
    for workers in ([0], range(1, len(fleet.workers))):
        for index, holder in fleet.call_on(workers, calls.reserve, run=run).require_all().items():
            if holder == run and index > 0:
                raise WorkError(
                    f"worker {index} of {pod} is the same machine as another.", hint="List it once."
                )
            if holder is not None:
                raise WorkError(
                    f"{pod} is busy: the run '{holder}' has worker {index}.",
                    hint=f"Wait for it, as --queue does, or end it with `podctl stop {holder}`.",
                )


def wait_until_free(workers: Sequence[Worker], run: str) -> None:
    """After a cancelled staging: an agent keeps its worker until it has ended its install or set-up."""
    deadline = time.monotonic() + _SECONDS_TO_LET_GO
    with Fleet(workers) as fleet:
        waiting = list(range(len(workers)))
        while waiting and time.monotonic() < deadline:
            holders = fleet.each(
                lambda agent: agent.call(calls.reserved_by), waiting, _SECONDS_TO_LET_GO
            ).values
            waiting = [index for index, holder in holders.items() if holder == run]
            time.sleep(0.1 * bool(waiting))
