"""Reserve a pod's accelerators for one run or operation at a time, and check that its TPUs can be opened."""

import time
from collections.abc import Mapping, Sequence

from podctl.deploy.progress import Progress
from podctl.pods.pod import Pod
from podctl.pods.workers import Worker
from podctl.remote.agents.fleet import Fleet
from podctl.remote.doctor.findings import (
    Finding,
    holder_findings,
    locked_memory_findings,
    stale_lock_findings,
)
from podctl.remote.ranges import name_workers
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import TpuFacts
from trainer.spec.errors import WorkError

_RELEASE_TIMEOUT = 10


def reserve(fleet: Fleet, pod: str, run: str) -> None:
    """The workers stay reserved until these connections close or the run that they start ends."""
    # Reserve worker 0 first, so that if two launches race, one of them gets the whole pod.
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
    """Wait after a cancelled launch, since an agent keeps its reservation until an install or set-up ends."""
    deadline = time.monotonic() + _RELEASE_TIMEOUT
    with Fleet(workers) as fleet:
        waiting = list(range(len(workers)))
        while waiting and time.monotonic() < deadline:
            holders = fleet.each(
                lambda agent: agent.call(calls.reserved_by), waiting, _RELEASE_TIMEOUT
            ).values
            waiting = [index for index, holder in holders.items() if holder == run]
            if waiting:
                time.sleep(0.1)


def check_tpus(pod: Pod, fleet: Fleet, progress: Progress, *, must_be_free: bool) -> None:
    """Check a reserved pod's TPUs. A user's program may not need them, so it can ask for warnings only."""
    facts = _facts_once_booted(fleet, progress)
    locked = {index: fact for index, fact in facts.items() if fact["lock"] and not fact["lock"]["can_open"]}
    obstacles = [*holder_findings(pod.name, facts), *stale_lock_findings(pod.name, locked)]
    if obstacles and must_be_free:
        raise WorkError(
            "\n".join([f"The TPU of {pod.name} is not free.", *map(_describe, obstacles)]),
            hint="\n".join(dict.fromkeys(str(finding.fix) for finding in obstacles)),
        )
    for finding in [*obstacles, *locked_memory_findings(pod.name, facts)]:
        progress.say(f"warning: {_describe(finding)} {finding.fix}")


def _facts_once_booted(fleet: Fleet, progress: Progress) -> Mapping[int, TpuFacts]:
    """Wait for the TPU's device files, since sshd may be up before the driver is on a VM that just booted."""
    while True:
        facts = fleet.call(calls.examine_tpu).require_all()
        booting = [
            index
            for index, fact in facts.items()
            if fact["tpu_chips"]
            and not fact["has_device_files"]
            and time.time() < fleet.workers[index].booting_until
        ]
        if not booting:
            return facts
        progress.waiting(name_workers(booting), "waiting for the TPU's device files")
        time.sleep(1)


def _describe(finding: Finding) -> str:
    return f"{name_workers(finding.workers)}: {finding.message}"
