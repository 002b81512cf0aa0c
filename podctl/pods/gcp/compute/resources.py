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
_PREEMPTION_OR_EXPIRY = re.compile(r"compute\.instances\.(preempted|deferredDelete)")
_DESCRIPTION = re.compile(r"Made by podctl for the pod (\S+) in (\S+?)(?:, to resume the run (\w+))?\.")

CREATING, PROVISIONING, PREEMPTED = "CREATING", "PROVISIONING", "PREEMPTED"
STOPPED, DELETING = "STOPPED", "DELETING"
INCOMPLETE = "INCOMPLETE"
PARTIAL = "PARTIAL"
STARTING_STATES = (CREATING, WAITING, PROVISIONING)
_DOWN = ("PENDING_STOP", "STOPPING", "DEPROVISIONING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED")
_SLICE_NOT_UP = {"ACTIVATING", "DEACTIVATING", INCOMPLETE, FAILED}


class Series(NamedTuple):
    name: str  # the machine type without its number of chips
    image: str
    disk_type: str


SERIES = {
    "v5p": Series("ct5p-hightpu", _OLDER_IMAGE, "pd-balanced"),
    "v6e": Series("ct6e-standard", _OLDER_IMAGE, "hyperdisk-balanced"),
    "tpu7x": Series("tpu7x-standard", f"{_IMAGES}/ubuntu-accel-2404-amd64-tpu-tpu7x", "hyperdisk-balanced"),
}


def _tpu_chips(machine_type: str) -> int:
    match = _TPU_MACHINE.fullmatch(last_part(machine_type))
    return int(match[2]) if match else 0


def _can_be_worker(properties: InstanceProperties) -> bool:
    """Accept only TPU VMs that GKE does not manage. podctl never finds others, and so never deletes them."""
    return _tpu_chips(properties.machine_type) > 0 and "goog-gke-node" not in properties.labels


class Owner(NamedTuple):
    """The pod that a resource belongs to. It is written in the description, where any machine can read it."""

    pod: str
    zone: str
    run_id: str | None = None  # set if a watcher requested the pod

    @property
    def description(self) -> str:
        run = f", to resume the run {self.run_id}" if self.run_id else ""
        return f"Made by podctl for the pod {self.pod} in {self.zone}{run}."

    @property
    def part_name(self) -> str:
        """Return the name of the template and the policy. They are regional, so it hashes in the zone."""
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
    instances: list[Instance] = field(default_factory=list)  # sorted by name
    properties: InstanceProperties = field(default_factory=InstanceProperties)  # common to its VMs
    hosts: int = 0  # the number of VMs at its full size
    parts: list[Resource] = field(default_factory=list)  # podctl's instance template and policy for it
    is_being_inserted: bool = False  # A request for one of its resources is still in progress.
    is_suspending = False  # Only the Cloud TPU API's requests pass through that state.

    @property
    def main(self) -> Resource | None:
        """Return the pod's group, or its only instance."""
        return self.group or next(iter(self.instances), None)

    @property
    def is_empty(self) -> bool:
        return not (self.main or self.parts or self.is_being_inserted)

    @property
    def is_made_by_podctl(self) -> bool:
        return self.main is None or Owner(self.name, self.zone).owns(self.main)

    @property
    def run_id(self) -> str | None:
        """Return the id of the run for which `podctl watch` created this pod."""
        first = self.main or next(iter(self.parts), None)
        return owner.run_id if first and (owner := _owner_of(first)) else None

    @property
    def slices(self) -> int:
        """Return the number of slices. In a group without a topology, each VM is a slice of its own."""
        group = self.group
        is_one_slice = not group or group.policy_path or group.status.slices
        return 1 if is_one_slice else max(self.hosts, 1)

    @property
    def accelerator(self) -> str | None:
        """Return the TPU type of one slice, or None for a generation that podctl does not know."""
        machine_type, hosts = last_part(self.properties.machine_type), self.hosts // self.slices
        for family, series in SERIES.items():
            if hosts and machine_type.startswith(f"{series.name}-"):
                return f"{family}-{_tpu_chips(machine_type) * hosts * FAMILIES[family].units_per_chip}"
        return None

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
            return self._group_state(self.group, statuses)
        if not statuses.isdisjoint(_DOWN):
            return PREEMPTED if self.is_spot else STOPPED
        return self._vm_state(statuses)

    def _group_state(self, group: Group, statuses: set[str]) -> str:
        slice_states = {reported.state for reported in group.status.slices}
        is_creating = group.status.is_creating
        actions = {member.current_action for member in self.members}
        are_some_down = not statuses.isdisjoint(_DOWN)
        if actions == {DELETING} or (actions and not group.target_size):
            return DELETING
        if not statuses and self.errors.reject_preemption_notice:  # Waiting cannot fix that error.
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
        # While new VMs are being created, the slice may still show the state of the previous ones.
        if FAILED in slice_states and not (is_creating or CREATING in actions):
            return FAILED
        lacks_vms = are_some_down or (group.status.is_stable and len(self.instances) < self.hosts)
        if lacks_vms and REPAIRING not in statuses:
            return INCOMPLETE
        state = self._vm_state(statuses)
        return PROVISIONING if state == READY and not slice_states.isdisjoint(_SLICE_NOT_UP) else state

    def _vm_state(self, statuses: set[str]) -> str:
        if REPAIRING in statuses:
            return REPAIRING
        if statuses <= {"PENDING"}:
            return WAITING
        running = [vm for vm in self.instances if vm.status == "RUNNING" and vm.internal_address]
        return READY if len(running) == len(self.instances) == self.hosts else PROVISIONING

    @property
    def is_pending(self) -> bool:
        return self.state in (*STARTING_STATES, REPAIRING)

    @property
    def is_unhealthy(self) -> bool:
        return self.state in (REPAIRING, INCOMPLETE)

    @property
    def is_lost(self) -> bool:
        """Return whether the pod will not become ready by itself. A stopped VM does not count as lost."""
        is_emptied = self.state == STOPPED and not self.instances
        return is_emptied or self.state in (PREEMPTED, FAILED, DELETING, PARTIAL, NOT_FOUND)

    @property
    def is_alive(self) -> bool:
        return not self.is_lost

    @property
    def errors(self) -> Errors:
        """Return the errors that keep a group from getting its VMs, such as a lack of capacity or quota."""
        if not self.group:
            return Errors()
        status = self.group.status
        reports: list[GroupStatus | Slice | Member] = [status, *status.slices, *self.members]
        return Errors(errors=[error for report in reports for error in report.errors])

    @property
    def refusal(self) -> Refused | None:
        """Return the error of a group that never got any machines."""
        if self.state == FAILED and not self.instances:
            return self.errors.refusal(f"get {self.name} in {self.zone}")
        return None

    @property
    def cause(self) -> str | None:
        """Return why the pod is not ready, beyond what its state says."""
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
    """Look up a pod in one zone. Unless `thoroughly`, skip the template and policy of one that has VMs."""
    if not CLOUD_NAME.fullmatch(name):
        return ComputeEngineResources(name, zone)
    if not thoroughly and (resources := _find_group_or_instance(api, name, zone)):
        return resources
    owner = Owner(name, zone)
    part_paths = [api.in_region(zone, collection, owner.part_name) for collection in (TEMPLATES, POLICIES)]
    targets = {*part_paths, api.in_zone(zone, GROUPS, name), api.in_zone(zone, INSTANCES, name)}
    # List the operations first, so that a resource whose creation ends meanwhile shows in the later calls.
    is_being_inserted = any(
        not operation.is_done
        and operation.operation_type.endswith("insert")
        and path_of(operation.target_link) in targets
        for scope in (api.in_zone(zone), api.in_region(zone))
        for operation in api.operations(scope, "status != DONE")
    )
    resources = _find_group_or_instance(api, name, zone) or ComputeEngineResources(name, zone)
    resources.parts = [part for path in part_paths if (part := api.get(Resource, path)) and owner.owns(part)]
    resources.is_being_inserted = is_being_inserted
    return resources


def survey(api: ComputeEngineApi, zone: str | None, name: str | None) -> list[ComputeEngineResources]:
    """Return the project's pods, or those of one name. A VM in a group is returned only if it is named."""
    if name and not CLOUD_NAME.fullmatch(name):
        return []
    part_names = f"{_part_prefix(name)}.*" if name else None
    # This call goes first and alone, so that a disabled API costs only one.
    groups = api.list_all_zones(Group, GROUPS, name)
    with ThreadPoolExecutor(8) as pool:
        instance_listing = pool.submit(api.list_all_zones, Instance, INSTANCES, name)
        policy_listing = pool.submit(api.list_all_zones, Policy, POLICIES, part_names)
        templates = api.list_all_zones(Template, TEMPLATES, part_names)
        instances = list(filter(_can_be_worker, instance_listing.result()))
        for_tpus = {template.path for template in templates if _can_be_worker(template.properties)}
        with_tpus = {instance.group_key for instance in instances}
        if not name:
            groups = [group for group in groups if group.template_path in for_tpus or group.key in with_tpus]
        by_group = list(pool.map(lambda group: _group_resources(api, group, zone), groups))
        parts: list[Resource] = [*templates, *policy_listing.result()]
    alone = [_instance_resources(instance) for instance in instances if name or not instance.group_key]
    pods = {(pod.name, pod.zone): pod for pod in [*alone, *filter(None, by_group)]}
    for part in parts:
        if (owner := _owner_of(part)) and part.name == owner.part_name:
            key = owner.pod, owner.zone
            pods.setdefault(key, ComputeEngineResources(*key)).parts.append(part)
    return [pod for _, pod in sorted(pods.items()) if zone in (None, pod.zone) and name in (None, pod.name)]


def was_ended_by_google(api: ComputeEngineApi, zone: str, machine: int) -> bool | None:
    """Return True if Compute Engine ended this VM, False if a person did, and None if that is unknown.

    A preempted or expired VM may be deleted, and then its operations are the only record of why.
    """
    operations = api.operations(api.in_zone(zone), f"targetId = {machine}")
    kinds = {operation.operation_type for operation in operations if operation.target_id == machine}
    if any(map(_PREEMPTION_OR_EXPIRY.fullmatch, kinds)):
        return True
    return False if "delete" in kinds else None


def _find_group_or_instance(api: ComputeEngineApi, name: str, zone: str) -> ComputeEngineResources | None:
    for path in (api.in_zone(zone, GROUPS, name), api.in_region(zone, GROUPS, name)):
        group = api.get(Group, path)
        if group and zone in (group.zones or [zone]) and (resources := _group_resources(api, group, zone)):
            return resources
    instance = api.get(Instance, api.in_zone(zone, INSTANCES, name))
    return _instance_resources(instance) if instance and _can_be_worker(instance) else None


def _instance_resources(instance: Instance) -> ComputeEngineResources:
    return ComputeEngineResources(
        instance.name, instance.zone, instances=[instance], properties=instance, hosts=1
    )


def _group_resources(
    api: ComputeEngineApi, group: Group, likely_zone: str | None
) -> ComputeEngineResources | None:
    """Return None unless the group's VMs are TPUs. A regional group is placed in the zone of its VMs."""
    members = api.members(group)
    instances = sorted(api.instances(members), key=lambda instance: instance.name)
    if instances:
        properties: InstanceProperties = instances[0]
    elif group.template_path and (template := api.get(Template, group.template_path)):
        properties = template.properties
    else:
        return None
    if not _can_be_worker(properties):
        return None
    hosts = group.target_size
    if not hosts and group.policy_path and (policy := api.get(Policy, group.policy_path)):
        sides = re.findall(r"\d+", policy.topology)
        hosts = math.prod(map(int, sides)) // _tpu_chips(properties.machine_type)
    possible = [likely_zone] if likely_zone in group.zones else group.zones
    zone = instances[0].zone if instances else next(iter(possible), likely_zone)
    return ComputeEngineResources(group.name, zone or "", group, members, instances, properties, hosts)
