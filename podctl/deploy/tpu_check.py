"""What would keep libtpu from starting on a pod's workers."""

import time
from collections.abc import Iterator, Mapping

from podctl.deploy.progress import Progress
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.doctor.findings import Finding
from podctl.remote.doctor.tpu_findings import holder_findings, locked_memory_findings, stale_lock_findings
from podctl.remote.ranges import name_workers
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import TpuFacts
from trainer.spec.errors import WorkError


def check_tpus(pod: Pod, fleet: Fleet, progress: Progress, *, must_be_free: bool) -> None:
    """Call once the pod is reserved. A program of the user's own may not need the TPU, and is only warned."""
    facts = _facts_once_booted(fleet, progress)
    in_the_way = {
        index: fact for index, fact in facts.items() if fact["lock"] and not fact["lock"]["can_open"]
    }
    obstacles = [*holder_findings(pod.name, facts), *stale_lock_findings(pod.name, in_the_way)]
    if obstacles and must_be_free:
        raise WorkError(
            "\n".join([f"The TPU of {pod.name} is not free.", *_lines(obstacles)]),
            hint="\n".join(dict.fromkeys(str(finding.fix) for finding in obstacles)),
        )
    for finding in [*obstacles, *locked_memory_findings(pod.name, facts)]:
        progress.say(f"warning: {next(_lines([finding]))} {finding.fix}")


def _facts_once_booted(fleet: Fleet, progress: Progress) -> Mapping[int, TpuFacts]:
    """On a VM that has just booted, sshd may be up before the TPU's driver is."""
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


def _lines(findings: list[Finding]) -> Iterator[str]:
    return (f"{name_workers(finding.workers)}: {finding.message}" for finding in findings)
