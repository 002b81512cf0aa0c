"""A pod in Compute Engine."""

import contextlib
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from podctl.home import DamagedFile
from podctl.pods.gcp.access import Access, KeyHolder, MetadataChange, public_key
from podctl.pods.gcp.compute.api import ComputeEngineApi
from podctl.pods.gcp.compute.blueprint import ComputeEngineBlueprint, blueprint_for
from podctl.pods.gcp.compute.resources import (
    DELETING,
    PREEMPTED,
    STOPPED,
    ComputeEngineResources,
    look,
    survey,
    was_ended_by_google,
)
from podctl.pods.gcp.compute.schema import GROUPS, INSTANCES, Instance, last_part
from podctl.pods.gcp.pod import FAILED, READY, GcpPod, Vm
from podctl.pods.gcp.settings import Order
from podctl.pods.pod import DeletionPermission, PodDeleted, PodPreempted
from podctl.pods.workers import PUBLISHED_KEYS, Worker
from podctl.stored import Stored
from trainer.spec.errors import RequestError, UserError

_CACHE_SECONDS = 30


def stable_worker_order(previous: Sequence[str], names: Sequence[str]) -> list[str]:
    """Put `names` in worker order. Each keeps its place in `previous` if it can, and the rest fill gaps."""
    present = set(names)
    places = [name if name in present else None for name in previous[: len(names)]]
    others = iter(sorted(present.difference(places)))
    return [*(name or next(others) for name in places), *others]


class ComputeEnginePod(GcpPod[ComputeEngineApi, ComputeEngineResources]):
    KIND = "compute"
    api_class, resources_class = ComputeEngineApi, ComputeEngineResources
    look, survey = staticmethod(look), staticmethod(survey)

    def set_resources(self, resources: ComputeEngineResources) -> None:
        super().set_resources(resources)
        if not resources.is_made_by_podctl:
            self.settings.order = None
        if resources.state == READY:  # If some VMs were missing, the others would be renumbered.
            self.settings.instances = [instance.name for instance in self._ordered_instances]

    @property
    def is_ours(self) -> bool:
        """Return whether podctl created the pod. After a lookup, that includes podctl on another machine."""
        seen = self._resources
        return super().is_ours or bool(seen and seen.main and seen.is_made_by_podctl)

    @property
    def size(self) -> int:
        return self.resources.hosts

    @property
    def machines(self) -> list[int]:
        return [instance.id for instance in self._ordered_instances]

    def blueprint_for(self, order: Order) -> ComputeEngineBlueprint:
        login = Access(self.api, [], self.settings.user).metadata_for_new_vms(public_key(self.key))
        return blueprint_for(order, str(self.settings.zone), login)

    def require_ready(self) -> None:
        resources = self.resources
        if refusal := resources.refusal:
            raise refusal
        if resources.state in (PREEMPTED, FAILED):
            raise self._preemption()
        if resources.state != READY:
            raise self._not_ready(self._how_to_make_again)

    def workers_for_run(self, machines: list[int], *, were_lost: bool) -> list[Worker]:
        resources = self.refresh()
        names = {instance.id: instance.name for instance in resources.instances}
        if resources.is_lost or (machines and set(machines) != set(names)):
            if self._was_deleted(machines):
                raise self._machines_changed(PodDeleted, self._how_to_make_again)
            raise self._preemption()
        if machines:  # The run may have numbered them on another control node.
            self.settings.instances = [names[machine] for machine in machines]
        return self.workers()

    def deletion_urls(self) -> list[str]:
        """Return only the group's or instance's URL. The template and policy are in use until it is gone."""
        main = self.check_deletable().main
        return [self.api.url(main.path)] if main else []

    def deletion_permission(self) -> DeletionPermission:
        (url,) = self.deletion_urls()
        permission = f"compute.{GROUPS if self.resources.group else INSTANCES}.delete"
        return self._deletion_permission(url, permission, "roles/compute.instanceAdmin.v1")

    def check_deletable(self) -> ComputeEngineResources:
        resources = self.refresh(thoroughly=True)
        if not resources.group and (group := next((vm.group_key for vm in resources.instances), None)):
            raise RequestError(
                f"{self.name} is one VM of the group {last_part(group)}.",
                hint=f"Name {last_part(group)} instead.",
            )
        return resources

    @property
    def _ordered_instances(self) -> list[Instance]:
        by_name = {instance.name: instance for instance in self.resources.instances}
        return [by_name[name] for name in stable_worker_order(self.settings.instances, list(by_name))]

    def _preemption(self) -> PodPreempted:
        resources = self.resources
        if resources.is_alive:
            return self._machines_changed(PodPreempted, "`podctl resume` goes on with its new ones.")
        if resources.state == FAILED:
            return self._preempted(FAILED, resources.cause)
        return self._preempted(PREEMPTED, None)

    def _was_deleted(self, machines: list[int]) -> bool:
        """Return whether somebody deleted the machines on purpose, so that no watcher may replace them."""
        resources = self.resources
        if not resources.main and len(machines) > 1:  # A preemption would have left the group.
            return True
        is_group_in_place = resources.group and resources.state not in (STOPPED, DELETING)
        if not machines or resources.is_alive or is_group_in_place:
            return False
        was_taken = was_ended_by_google(self.api, resources.zone, machines[0])
        if was_taken is None:
            order = self.settings.order
            return not (self.is_spot and not resources.group) and not (order and order.flex_start)
        return not was_taken

    def _access_and_vms(self) -> tuple[Access, list[Vm]]:
        instances = self._ordered_instances
        holders = [
            KeyHolder(vm.name, vm.metadata.by_key, functools.partial(self._change_metadata, vm))
            for vm in instances
        ]
        access = Access(self.api, holders, self.settings.user)
        keys: list[tuple[str, ...]] = [()] * len(instances)
        if access.is_on("enable-guest-attributes"):
            keys = _published_host_keys(self.api, instances, self.folder / PUBLISHED_KEYS)
        return access, [
            Vm(
                internal_address=instance.internal_address,
                external_address=instance.external_address,
                host_key_alias=f"compute.{instance.id}",
                host_keys=keys[number],
                instance=instance.name,
                zone=instance.zone,
                slice=number if self.slices > 1 else 0,
            )
            for number, instance in enumerate(instances)
        ]

    def _change_metadata(self, stale: Instance, change: MetadataChange) -> None:
        if (instance := self.api.get(Instance, stale.path)) and (values := change(instance.metadata.by_key)):
            self.api.replace_metadata(instance, values)


class _HostKeyCache(Stored):
    time: float
    keys: dict[int, tuple[str, ...]]  # by instance id


def _published_host_keys(
    api: ComputeEngineApi, instances: Sequence[Instance], cache: Path
) -> list[tuple[str, ...]]:
    """Return each VM's host keys. Commands share a cache, as the API allows ten queries a minute per VM."""

    def read(instance: Instance) -> tuple[str, ...]:
        with contextlib.suppress(UserError):  # The keys are needed only to verify one that has changed.
            return api.host_keys(instance)
        return ()

    ids = [instance.id for instance in instances]
    with contextlib.suppress(DamagedFile):
        cached = _HostKeyCache.load(cache)
        if cached and 0 <= time.time() - cached.time < _CACHE_SECONDS and set(ids) <= set(cached.keys):
            return [cached.keys[machine] for machine in ids]
    with ThreadPoolExecutor(16) as pool:
        keys = list(pool.map(read, instances))
    with contextlib.suppress(OSError):
        _HostKeyCache(time=time.time(), keys=dict(zip(ids, keys, strict=True))).save(cache)
    return keys
