"""What Compute Engine holds of one pod, and the state that follows from it.

Google does not document whether a group always shows its slice's state, or what size a group has once its
flex-start time is over. The states here allow for either answer.
"""

from dataclasses import dataclass, field

from podctl.pods.gcp.compute.machine_types import accelerator_of
from podctl.pods.gcp.compute.ownership import Owner, owner_of
from podctl.pods.gcp.compute.schema import Errors, Group, Instance, InstanceProperties, Member, Resource
from podctl.pods.gcp.pod import FAILED, NOT_FOUND, READY, REPAIRING, WAITING

CREATING, PROVISIONING, PREEMPTED = "CREATING", "PROVISIONING", "PREEMPTED"
STOPPED, DELETING = "STOPPED", "DELETING"
INCOMPLETE = "INCOMPLETE"
PARTIAL = "PARTIAL"
ON_ITS_WAY = (CREATING, WAITING, PROVISIONING)

_DOWN = ("PENDING_STOP", "STOPPING", "DEPROVISIONING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED")
_SLICE_NOT_UP = {"ACTIVATING", "DEACTIVATING", INCOMPLETE, FAILED}


@dataclass
class PodResources:
    name: str
    zone: str
    group: Group | None = None
    members: list[Member] = field(default_factory=list)
    instances: list[Instance] = field(default_factory=list)  # by name
    properties: InstanceProperties = field(default_factory=InstanceProperties)  # of each VM
    hosts: int = 0  # that it has at its full size
    parts: list[Resource] = field(default_factory=list)  # the template and the policy that podctl made for it
    is_being_inserted: bool = False  # Something of it has been asked for, and may not show yet.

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
        """Of the run that a watcher asked for it for."""
        first = self.main or next(iter(self.parts), None)
        return owner.run_id if first and (owner := owner_of(first)) else None

    @property
    def slices(self) -> int:
        """Without a topology, each of a group's VMs is a slice of its own."""
        group = self.group
        is_one_slice = not group or group.policy_path or group.status.applied_accelerator_topologies
        return 1 if is_one_slice else max(self.hosts, 1)

    @property
    def accelerator(self) -> str | None:
        return accelerator_of(self.properties.machine_type, self.hosts // self.slices)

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
        slice_states = {topology.state for topology in group.status.applied_accelerator_topologies}
        is_creating = group.status.bulk_instance_operation.in_progress
        actions, are_some_down = (
            {member.current_action for member in self.members},
            not statuses.isdisjoint(_DOWN),
        )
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
        state = self.state
        return state in (PREEMPTED, FAILED, DELETING, PARTIAL, NOT_FOUND) or (
            state == STOPPED and not self.instances
        )

    @property
    def is_alive(self) -> bool:
        return not self.is_lost

    @property
    def errors(self) -> Errors:
        """Why a group has not got its VMs, such as capacity or quota."""
        if not self.group:
            return Errors()
        status = self.group.status
        reports = [
            status.bulk_instance_operation.last_progress_check.error,
            *(topology.state_details.error for topology in status.applied_accelerator_topologies),
            *(member.last_attempt.errors for member in self.members),
        ]
        return Errors(errors=[error for report in reports for error in report.errors])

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
        return " ".join(f"{each.rstrip('.')}." for each in dict.fromkeys(filter(None, sentences))) or None
