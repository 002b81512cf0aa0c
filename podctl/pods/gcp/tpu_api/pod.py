"""A pod in the Cloud TPU API."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from podctl.pods.gcp.access import Access, KeyHolder, MetadataChange
from podctl.pods.gcp.api import UNKNOWN, GuestAttributes
from podctl.pods.gcp.pod import READY, GcpPod, Vm
from podctl.pods.gcp.tpu_api.api import TpuApi
from podctl.pods.gcp.tpu_api.resources import PREEMPTED, TpuApiResources, look, survey
from podctl.pods.gcp.tpu_api.schema import Node, QueuedResource
from podctl.pods.pod import DeletionPermission, PodDeleted, PodPreempted
from podctl.pods.workers import Worker
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError, UserError, WorkError

RequestFilter = Callable[[QueuedResource], bool]
_POLICY_HINT = "The policy compute.disableGuestAttributesAccess must be off."


class TpuApiPod(GcpPod[TpuApi, TpuApiResources]):
    KIND = "cloud"
    api_class, resources_class = TpuApi, TpuApiResources
    look, survey = staticmethod(look), staticmethod(survey)

    @property
    def size(self) -> int:
        resources, accelerator = self.resources, self.settings.accelerator
        if resources.state == READY or not accelerator:
            return sum(len(node.worker_endpoints) for node in resources.nodes)
        return parse_accelerator(accelerator).hosts * resources.slices  # the size when it is ready

    @property
    def is_one_slice_of_many(self) -> bool:
        return any(node.multislice_node and node.short_name == self.name for node in self.resources.nodes)

    @property
    def machines(self) -> list[int]:
        return [node.id for node in self.resources.nodes]

    @property
    def state_that_keeps_disks(self) -> str | None:
        """A multislice pod that has lost a slice still has the disks of its other slices."""
        resources = self.resources
        has_live_slice = resources.state != READY and any(node.state == READY for node in resources.nodes)
        return resources.state if has_live_slice else super().state_that_keeps_disks

    def _preemption(self) -> PodPreempted:
        resources = self.resources
        state = "SUSPENDED" if resources.state == READY else resources.state
        if resources.is_being_repaired:
            message = f"{self.ref} is {state}. {resources.cause}"
            return PodPreempted(message, hint="`podctl resume` waits for that.")
        return self._preempted(state, resources.cause)

    def require_ready(self) -> None:
        resources, name, state = self.resources, self.name, self.resources.state
        if refusal := resources.refusal:
            raise refusal
        if (state in PREEMPTED or resources.is_preempted) and not resources.is_being_repaired:
            raise self._preemption()
        if state != READY:
            start = f"Start it: gcloud compute tpus tpu-vm start {name} --zone {resources.zone}"
            broken = f"Cloud TPU gives that state after a failed repair. {self._how_to_make_again}"
            raise self._not_ready({"STOPPED": start, UNKNOWN: broken}.get(state))
        if not all(node.worker_endpoints for node in resources.nodes):
            raise WorkError(f"Cloud TPU lists no workers for {name} yet.", hint="Try again in a while.")

    def workers_for_run(self, machines: list[int], *, were_lost: bool) -> list[Worker]:
        resources = self.refresh(thoroughly=were_lost)
        if machines and self.machines != machines:
            hint = f"If {self.name} has not been made again, `podctl pod create` does that."
            # A preemption leaves a node or a request behind.
            raise self._machines_changed(PodDeleted if resources.is_empty else PodPreempted, hint)
        if resources.is_preempted:
            raise self._preemption()
        return self.workers()

    def deletion_urls(self) -> list[str]:
        resources = self.check_deletable()
        return list(map(self.api.deletion_url, resources.live_requests or resources.nodes))

    def deletion_permission(self) -> DeletionPermission:
        """The permission to delete nodes also covers their queued resources."""
        return self._deletion_permission(self.deletion_urls()[0], "tpu.nodes.delete", "roles/tpu.admin")

    def check_deletable(self, chosen: RequestFilter = lambda _: True) -> TpuApiResources:
        """Return the pod's nodes and `chosen` requests. Refuse if deleting them would affect another pod."""
        resources = self.refresh(thoroughly=True)
        resources = dataclasses.replace(resources, requests=list(filter(chosen, resources.requests)))
        if self.is_one_slice_of_many:
            raise RequestError(
                f"{self.name} is one slice of a larger pod.",
                hint=f"Delete {self.name.rpartition('-')[0]} instead.",
            )
        for request in resources.requests:
            if others := sorted(set(request.pods) - {resources.name}):
                raise RequestError(
                    f"The queued resource {request.short_name} holds {', '.join(others)} "
                    f"as well as {self.name}.",
                    hint=f"To delete all of them: gcloud compute tpus queued-resources delete "
                    f"{request.short_name} --zone {resources.zone} --force",
                )
        return resources

    def _access_and_vms(self) -> tuple[Access, list[Vm]]:
        nodes = self.resources.nodes
        node_vms = functools.partial(_node_vms, self.api, needs_names=self.settings.route == "iap")
        with ThreadPoolExecutor(8) as pool:
            by_node = pool.map(node_vms, nodes, range(len(nodes)))
            holders = [
                KeyHolder(node.short_name, node.metadata, functools.partial(self._change_metadata, node))
                for node in nodes
            ]
            return Access(self.api, holders, self.settings.user), [vm for vms in by_node for vm in vms]

    def _change_metadata(self, stale: Node, change: MetadataChange) -> None:
        if (node := self.api.node(stale.zone, stale.short_name)) and (metadata := change(node.metadata)):
            self.api.replace_metadata(node, metadata)


def _node_vms(api: TpuApi, node: Node, slice_number: int, *, needs_names: bool) -> list[Vm]:
    """Return a node's VMs. Their names and host keys are guest attributes, which only IAP requires."""
    endpoints = node.worker_endpoints
    try:
        attributes = api.guest_attributes(node)
    except UserError as error:
        if needs_names:
            error.hint = f"IAP needs them. {_POLICY_HINT} {error.hint or ''}".strip()
            raise
        attributes = []
    if len(attributes) != len(endpoints):  # Entries are matched to workers only by their position.
        attributes = [GuestAttributes()] * len(endpoints)
    vms = [
        Vm(
            internal_address=endpoint.ip_address,
            external_address=endpoint.external_ip,
            host_key_alias=f"tpu.{node.id}-{place}",
            host_keys=published.host_keys,
            instance=published.query_value.by_key.get("hostname", "").lstrip("-"),
            zone=node.zone,
            slice=slice_number,
        )
        for place, (endpoint, published) in enumerate(zip(endpoints, attributes, strict=True))
    ]
    if needs_names and not all(vm.instance for vm in vms):
        raise WorkError(
            f"The workers of {node.short_name} have not published their host names, which IAP needs.",
            hint=f"Try again in a minute. {_POLICY_HINT}",
        )
    return vms
