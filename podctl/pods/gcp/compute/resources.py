"""Find what Compute Engine holds under a pod's name, and derive the pod's state from it.

Google does not document whether a group always shows its slice's state, or what size a group has once its
flex-start time is over. The states here allow for either answer.
"""

import hashlib
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from podctl.pods.gcp.compute.api import ComputeEngineApi
from podctl.pods.gcp.compute.schema import (
    GROUPS,
    INSTANCES,
    POLICIES,
    TEMPLATES,
    Errors,
    Group,
    GroupStatus,
    Instance,
    InstanceProperties,
    Member,
    Policy,
    Resource,
    Slice,
    Template,
    last_part,
    path_of,
)
from podctl.pods.gcp.pod import CLOUD_NAME, FAILED, NOT_FOUND, READY, REPAIRING, WAITING, as_sentences
from podctl.pods.gcp.refusals import Refused
from trainer.spec.accelerators import FAMILIES

_IMAGES = "projects/ubuntu-os-accelerator-images/global/images/family"
_OLDER_IMAGE = f"{_IMAGES}/ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
_TPU_MACHINE = re.compile(r"((?:ct|tpu)\d\w*-\w+)-(\d+)t(-tpu)?")
_OF_GKE = "goog-gke-node"
_BY_COMPUTE_ENGINE = re.compile(r"compute\.instances\.(preempted|deferredDelete)")
_DESCRIPTION = re.compile(r"Made by podctl for the pod (\S+) in (\S+?)(?:, to resume the run (\w+))?\.")

CREATING, PROVISIONING, PREEMPTED = "CREATING", "PROVISIONING", "PREEMPTED"
STOPPED, DELETING = "STOPPED", "DELETING"
INCOMPLETE = "INCOMPLETE"
PARTIAL = "PARTIAL"
ON_ITS_WAY = (CREATING, WAITING, PROVISIONING)
_DOWN = ("PENDING_STOP", "STOPPING", "DEPROVISIONING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED")
_SLICE_NOT_UP = {"ACTIVATING", "DEACTIVATING", INCOMPLETE, FAILED}


class Series(NamedTuple):
    name: str  # A machine type adds its number of chips.
    image: str
    disk_type: str


SERIES = {
    "v5p": Series("ct5p-hightpu", _OLDER_IMAGE, "pd-balanced"),
    "v6e": Series("ct6e-standard", _OLDER_IMAGE, "hyperdisk-balanced"),
    "tpu7x": Series("tpu7x-standard", f"{_IMAGES}/ubuntu-accel-2404-amd64-tpu-tpu7x", "hyperdisk-balanced"),
}


def _chips_of(machine_type: str) -> int:
    """0 for one that is no TPU."""
    match = _TPU_MACHINE.fullmatch(last_part(machine_type))
    return int(match[2]) if match else 0


def _is_pod_material(properties: InstanceProperties) -> bool:
    """Other VMs are never found, and so never deleted. GKE's nodes are GKE's to manage."""
    return _chips_of(properties.machine_type) > 0 and _OF_GKE not in properties.labels


def _accelerator_of(machine_type: str, hosts: int) -> str | None:
    """None for a generation that is newer than the table."""
    for family, series in SERIES.items():
        if hosts and last_part(machine_type).startswith(f"{series.name}-"):
            return f"{family}-{_chips_of(machine_type) * hosts * FAMILIES[family].units_per_chip}"
    return None


class Owner(NamedTuple):
    """What podctl makes names its pod in its description, so any machine can tell what belongs to a pod."""

    pod: str
    zone: str
    run_id: str | None = None  # if a watcher asked for it

    @property
    def description(self) -> str:
        run = f", to resume the run {self.run_id}" if self.run_id else ""
        return f"Made by podctl for the pod {self.pod} in {self.zone}{run}."

    @property
    def part_name(self) -> str:
        """Of its template and its policy. They are regional, and each zone may have a pod of this name."""
        return f"{_part_prefix(self.pod)}{hashlib.sha256(f'{self.zone}/{self.pod}'.encode()).hexdigest()[:8]}"

    def owns(self, resource: Resource) -> bool:
        stated = _owner_of(resource)
        return stated is not None and (stated.pod, stated.zone) == (self.pod, self.zone)


def _part_prefix(pod: str) -> str:
    return f"podctl-{pod[:47]}-"  # A name has at most 63 characters.


def _owner_of(resource: Resource) -> Owner | None:
    match = _DESCRIPTION.fullmatch(resource.description)
    return Owner(*match.groups()) if match else None


@dataclass
class ComputeEngineResources:
    name: str
    zone: str
    group: Group | None = None
    members: list[Member] = field(default_factory=list)
    instances: list[Instance] = field(default_factory=list)  # by name
    properties: InstanceProperties = field(default_factory=InstanceProperties)  # of each VM
    hosts: int = 0  # that it has at its full size
    parts: list[Resource] = field(default_factory=list)  # the template and the policy that podctl made for it
    is_being_inserted: bool = False  # Something of it has been asked for, and may not show yet.
    is_suspending = False  # Only the Cloud TPU API's requests pass through that state.

    @property
    def main(self) -> Resource | None:
        """The group, or the one instance."""
        return self.group or next(iter(self.instances), None)

    @property
    def is_empty(self) -> bool:
        return not (self.main or self.parts or self.is_being_inserted)

    @property
    def is_podctls(self) -> bool:
        return self.main is None or Owner(self.name, self.zone).owns(self.main)

    @property
    def run_id(self) -> str | None:
        """The id of the run for which `podctl watch` created this pod."""
        first = self.main or next(iter(self.parts), None)
        return owner.run_id if first and (owner := _owner_of(first)) else None

    @property
    def slices(self) -> int:
        """Without a topology, each of a group's VMs is a slice of its own."""
        group = self.group
        is_one_slice = not group or group.policy_path or group.status.slices
        return 1 if is_one_slice else max(self.hosts, 1)

    @property
    def accelerator(self) -> str | None:
        return _accelerator_of(self.properties.machine_type, self.hosts // self.slices)

    @property
    def is_spot(self) -> bool:
        return self.properties.scheduling.is_spot

    @property
    def state(self) -> str:
        """A pod in Compute Engine has one of these states:

        - `CREATING`, `WAITING_FOR_RESOURCES`, `PROVISIONING`: The pod is on its way. `launch` waits, and
          shows any capacity or quota error.
        - `READY`: Every VM is running, and the slice is active.
        - `REPAIRING`: Compute Engine is repairing a host and will restart the VMs. `launch` waits.
        - `INCOMPLETE`: Some of a group's VMs are down.
        - `PREEMPTED`: Its machines were taken away. A group's disks are billed until it is restored or
          deleted.
        - `FAILED`: Its slice has failed, or it never got any machines.
        - `STOPPED`: The instance is off, or the group has size 0.
        - `DELETING`: Its VMs are being deleted.
        - `PARTIAL`: Only podctl's instance template or workload policy is left. These cost nothing, and
          `pod create` and `pod delete` remove them.
        - `NOT_FOUND`: Nothing is left of it.
        """
        if not self.main:
            return CREATING if self.is_being_inserted else PARTIAL if self.parts else NOT_FOUND
        statuses = {instance.status for instance in self.instances}
        if self.group:
            return self._state_of(self.group, statuses)
        if not statuses.isdisjoint(_DOWN):
            return PREEMPTED if self.is_spot else STOPPED
        return self._state_of_vms(statuses)

    def _state_of(self, group: Group, statuses: set[str]) -> str:
        slice_states = {reported.state for reported in group.status.slices}
        is_creating = group.status.is_creating
        actions = {member.current_action for member in self.members}
        are_some_down = not statuses.isdisjoint(_DOWN)
        if actions == {DELETING} or (actions and not group.target_size):
            return DELETING
        if not statuses and self.errors.is_about_the_notice:  # Waiting cannot mend that.
            return FAILED
        if not statuses and not is_creating and actions <= {"NONE"}:
            if self.errors.errors:
                return FAILED
            if not group.target_size:
                return STOPPED
            return PREEMPTED if group.status.is_stable else WAITING
        if "REACTIVATING" in slice_states:
            return REPAIRING
        if self.is_spot and are_some_down:
            return PREEMPTED
        # While new VMs are being made, the slice may still show how the last ones ended.
        if FAILED in slice_states and not (is_creating or CREATING in actions):
            return FAILED
        is_short = are_some_down or (group.status.is_stable and len(self.instances) < self.hosts)
        if is_short and REPAIRING not in statuses:
            return INCOMPLETE
        state = self._state_of_vms(statuses)
        return PROVISIONING if state == READY and not slice_states.isdisjoint(_SLICE_NOT_UP) else state

    def _state_of_vms(self, statuses: set[str]) -> str:
        if REPAIRING in statuses:
            return REPAIRING
        if statuses <= {"PENDING"}:
            return WAITING
        running = [each for each in self.instances if each.status == "RUNNING" and each.internal_address]
        return READY if len(running) == len(self.instances) == self.hosts else PROVISIONING

    @property
    def is_coming(self) -> bool:
        return self.state in (*ON_ITS_WAY, REPAIRING)

    @property
    def is_unhealthy(self) -> bool:
        """Neither well, nor new, nor stopped by its owner. It may still recover."""
        return self.state in (REPAIRING, INCOMPLETE)

    @property
    def is_lost(self) -> bool:
        """It will not be ready again by itself, and no disk of it is being kept."""
        is_emptied = self.state == STOPPED and not self.instances
        return is_emptied or self.state in (PREEMPTED, FAILED, DELETING, PARTIAL, NOT_FOUND)

    @property
    def is_alive(self) -> bool:
        return not self.is_lost

    @property
    def errors(self) -> Errors:
        """Why a group has not got its VMs, such as capacity or quota."""
        if not self.group:
            return Errors()
        reports: list[GroupStatus | Slice | Member] = [
            self.group.status,
            *self.group.status.slices,
            *self.members,
        ]
        return Errors(errors=[error for report in reports for error in report.errors])

    @property
    def refusal(self) -> Refused | None:
        """The error of a group that never got any machines."""
        if self.state == FAILED and not self.instances:
            return self.errors.refusal(f"get {self.name} in {self.zone}")
        return None

    @property
    def cause(self) -> str | None:
        """Why it is not ready, as far as its state does not say."""
        state = self.state
        if state == READY:
            return None
        sentences = [error.message for error in self.errors.errors]
        sentences += [instance.status_message for instance in self.instances]
        if state == PARTIAL:
            sentences.append("It has no VMs, only a template or a policy, which cost nothing")
        elif state == REPAIRING:
            sentences.append("Compute Engine is repairing a host, and restarts the VMs by itself")
        elif state == STOPPED and self.group:
            sentences.append("Its group has the size 0")
        return as_sentences(sentences)


def look(api: ComputeEngineApi, name: str, zone: str, thoroughly: bool) -> ComputeEngineResources:
    """Unless `thoroughly`, a group or an instance comes without podctl's template and policy."""
    if not CLOUD_NAME.fullmatch(name):
        return ComputeEngineResources(name, zone)
    if not thoroughly and (found := _with_vms(api, name, zone)):
        return found
    owner = Owner(name, zone)
    part_paths = [api.in_region(zone, collection, owner.part_name) for collection in (TEMPLATES, POLICIES)]
    targets = {*part_paths, api.in_zone(zone, GROUPS, name), api.in_zone(zone, INSTANCES, name)}
    # Operations first: what one that has ended has made shows in the later calls.
    is_being_inserted = any(
        not operation.is_done
        and operation.operation_type.endswith("insert")
        and path_of(operation.target_link) in targets
        for scope in (api.in_zone(zone), api.in_region(zone))
        for operation in api.operations(scope, "status != DONE")
    )
    found = _with_vms(api, name, zone) or ComputeEngineResources(name, zone)
    found.parts = [part for path in part_paths if (part := api.get(Resource, path)) and owner.owns(part)]
    found.is_being_inserted = is_being_inserted
    return found


def survey(api: ComputeEngineApi, zone: str | None, name: str | None) -> list[ComputeEngineResources]:
    """The project's pods, or those of one name. Only by its name is one VM of a group a pod."""
    if name and not CLOUD_NAME.fullmatch(name):
        return []
    part_names = name and f"{_part_prefix(name)}.*"
    groups = api.everywhere(Group, GROUPS, name)  # alone, so that an API that is off costs one call
    with ThreadPoolExecutor(8) as pool:
        asked_instances = pool.submit(api.everywhere, Instance, INSTANCES, name)
        asked_policies = pool.submit(api.everywhere, Policy, POLICIES, part_names)
        templates = api.everywhere(Template, TEMPLATES, part_names)
        instances = list(filter(_is_pod_material, asked_instances.result()))
        tpu_templates = {each.path for each in templates if _is_pod_material(each.properties)}
        with_tpus = {instance.group_key for instance in instances}
        candidates = [
            each for each in groups if name or each.template_path in tpu_templates or each.key in with_tpus
        ]
        by_group = list(pool.map(lambda group: _of_group(api, group, zone), candidates))
        parts: list[Resource] = [*templates, *asked_policies.result()]
    alone = [_of_instance(instance) for instance in instances if name or not instance.group_key]
    pods = {(each.name, each.zone): each for each in [*alone, *filter(None, by_group)]}
    for part in parts:
        if (owner := _owner_of(part)) and part.name == owner.part_name:
            key = owner.pod, owner.zone
            pods.setdefault(key, ComputeEngineResources(*key)).parts.append(part)
    return [pod for _, pod in sorted(pods.items()) if zone in (None, pod.zone) and name in (None, pod.name)]


def was_taken_away(api: ComputeEngineApi, zone: str, machine: int) -> bool | None:
    """Whether Compute Engine ended this VM, and not a person. None if its operations do not say.

    A preempted or expired VM may be deleted without a trace, but for these.
    """
    operations = api.operations(api.in_zone(zone), f"targetId = {machine}")
    kinds = {operation.operation_type for operation in operations if operation.target_id == machine}
    if any(map(_BY_COMPUTE_ENGINE.fullmatch, kinds)):
        return True
    return False if "delete" in kinds else None


def _with_vms(api: ComputeEngineApi, name: str, zone: str) -> ComputeEngineResources | None:
    for path in (api.in_zone(zone, GROUPS, name), api.in_region(zone, GROUPS, name)):
        group = api.get(Group, path)
        if group and zone in (group.zones or [zone]) and (found := _of_group(api, group, zone)):
            return found
    instance = api.get(Instance, api.in_zone(zone, INSTANCES, name))
    return _of_instance(instance) if instance and _is_pod_material(instance) else None


def _of_instance(instance: Instance) -> ComputeEngineResources:
    return ComputeEngineResources(
        instance.name, instance.zone, instances=[instance], properties=instance, hosts=1
    )


def _of_group(api: ComputeEngineApi, group: Group, likely_zone: str | None) -> ComputeEngineResources | None:
    """None if it is no group of TPUs. A regional one is in the zone of its VMs."""
    members = api.members(group)
    instances = sorted(api.instances(members), key=lambda instance: instance.name)
    template = None if instances or not group.template_path else api.get(Template, group.template_path)
    properties = instances[0] if instances else template and template.properties
    if not properties or not _is_pod_material(properties):
        return None
    hosts = group.target_size
    if not hosts and group.policy_path and (policy := api.get(Policy, group.policy_path)):
        sides = re.findall(r"\d+", policy.topology)
        hosts = math.prod(map(int, sides)) // _chips_of(properties.machine_type)
    possible = [likely_zone] if likely_zone in group.zones else group.zones
    zone = instances[0].zone if instances else next(iter(possible), likely_zone)
    return ComputeEngineResources(group.name, zone or "", group, members, instances, properties, hosts)
