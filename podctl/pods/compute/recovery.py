"""What a supervisor can do about the Compute Engine pod of one attempt."""

import functools
from collections.abc import Sequence

from podctl.pods.compute import lifecycle
from podctl.pods.compute.blueprint import Blueprint
from podctl.pods.compute.pod import ComputePod
from podctl.pods.compute.replacement import ComputeReplacement
from podctl.pods.google.recovery import GoogleRecovery
from podctl.pods.google.settings import mark_deleted
from podctl.pods.recovery import Report


class ComputeRecovery(GoogleRecovery[ComputePod, Blueprint]):
    blueprint_class = Blueprint

    @property
    def was_spot(self) -> bool:
        blueprint = self._kept_blueprint()
        return blueprint is not None and blueprint.scheduling.is_spot

    def delete_pod(self, report: Report) -> bool:
        """Worker 0 has begun that, if it may. The template and the policy are left in any case."""
        pod = self._pod
        resources = pod.check_deletable()
        is_the_runs = set(pod.machines) <= set(self._request.machines) and (pod.machines or resources.is_lost)
        if is_the_runs and not resources.is_empty:
            lifecycle.delete(pod, functools.partial(report, str(pod.ref)), resources.main)
        if is_gone := not (pod.resources.main or pod.resources.is_being_inserted):
            mark_deleted(pod.ref)
        return is_gone

    def _draw_blueprint(self) -> Blueprint | None:
        pod = self._pod
        drawn = Blueprint.of(pod.api, pod.check_deletable())
        return drawn or (pod.blueprint_for(pod.settings.order) if pod.settings.order else None)

    def _check_zone(self, zone: str) -> None:
        self._pod.api.check_zone(zone)

    def _new_replacement(self, blueprint: Blueprint, pods: Sequence[ComputePod]) -> ComputeReplacement:
        return ComputeReplacement(blueprint, pods, self._request.run_id, self._timeout)
