"""Replace a pod in Compute Engine. A group is restored by resizing it to 0 and back.

Google does not document whether a repair keeps the VMs' ids, so podctl must cope with old and new ids.
"""

import functools
import time
from collections.abc import Sequence

from podctl.pods.gcp.api import pauses
from podctl.pods.gcp.compute import lifecycle
from podctl.pods.gcp.compute.blueprint import Blueprint
from podctl.pods.gcp.compute.pod import ComputePod
from podctl.pods.gcp.compute.resources import DELETING, ON_ITS_WAY, STOPPED
from podctl.pods.gcp.compute.schema import Group
from podctl.pods.gcp.pod import FAILED, READY, WAITING
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.replacement import HealthTimeout, Replacement
from podctl.pods.recovery import Report


class ComputeReplacement(Replacement[ComputePod]):
    def __init__(
        self, blueprint: Blueprint, pods: Sequence[ComputePod], run_id: str, timeout: HealthTimeout
    ) -> None:
        super().__init__(pods, run_id, timeout)
        self._blueprint = blueprint

    def _is_requested(self, pod: ComputePod) -> bool:
        """The run's own group may have been resized by its owner, so it counts only until it is ready."""
        return pod.resources.run_id == self._run_id or pod.resources.state in ON_ITS_WAY

    def _is_for_the_run(self, pod: ComputePod) -> bool:
        resources = pod.resources
        is_its_group = resources.group is not None and resources.group.id == self._blueprint.group_id
        return is_its_group or resources.run_id == self._run_id

    def _clear(self, pod: ComputePod, report: Report) -> None:
        """Somebody else's group is never deleted. podctl's own is, if the run may move to another zone."""
        resources, tell = pod.check_deletable(), functools.partial(report, str(pod.ref))
        if resources.group and not (resources.is_podctls and self._pods[1:]):
            try:
                self._empty(pod, resources.group, report)
                return
            except Refused as refusal:
                # Google's guides differ on whether Spot VMs come back so, or only in a new group.
                if refusal.status != 400 or refusal.is_conflict or not resources.is_podctls:
                    raise
        lifecycle.delete(pod, tell, resources.main)

    def _empty(self, pod: ComputePod, group: Group, report: Report) -> None:
        if group.target_size:
            report(str(pod.ref), "resizing the group to 0")
            pod.api.resize(group, 0)
        for _ in pauses():
            if pod.refresh().state != DELETING:
                return
            report(str(pod.ref), DELETING)

    def _queue(self, pod: ComputePod, report: Report) -> bool:
        resources = pod.refresh(thoroughly=True)
        is_ours = pod is self._pods[0] or self._is_for_the_run(pod)
        if resources.group and is_ours and resources.state in (STOPPED, FAILED):
            report(str(pod.ref), f"resizing the group to {self._blueprint.hosts}")
            pod.api.resize(resources.group, self._blueprint.hosts)
            pod.note_boot()
            return True
        if resources.main or resources.is_being_inserted:
            report(str(pod.ref), "somebody else's pod has the name")
            return False
        if resources.parts:
            lifecycle.delete(pod, functools.partial(report, str(pod.ref)), None)
        report(str(pod.ref), "asking for a new pod")
        lifecycle.request(pod, self._blueprint, self._run_id)
        return True

    def _wait(self, pod: ComputePod, report: Report) -> bool:
        deadline = time.monotonic() + self._timeout.seconds
        for _ in pauses():
            resources = pod.refresh()
            if resources.state == FAILED and not resources.instances:
                pod.require_ready()
            if self._is_dead(pod):
                break
            if resources.state == READY:
                pod.note_boot()  # After a repair too.
                return True
            report(str(pod.ref), pod.condition)
            is_in_line = resources.state == WAITING and self._is_for_the_run(pod)
            if is_in_line and self._pods[1:] and time.monotonic() > deadline:
                self._clear(pod, report)
                break
        return False
