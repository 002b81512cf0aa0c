"""A pod that the Cloud TPU API knows."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from podctl.pods.gcp.access import Access, KeyHolder, MetadataChange
from podctl.pods.gcp.messages import UNKNOWN
from podctl.pods.gcp.pod import READY, GooglePod, Vm
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.tpu_api import guests, inventory
from podctl.pods.gcp.tpu_api.api import Api
from podctl.pods.gcp.tpu_api.inventory import PREEMPTED, PodResources
from podctl.pods.gcp.tpu_api.schema import Node, QueuedResource
from podctl.pods.pod import DeletionRight, PodDeleted, PodPreempted
from podctl.pods.workers import Worker
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError, WorkError

Choice = Callable[[QueuedResource], bool]


class CloudPod(GooglePod[PodResources]):
    KIND = "cloud"

    @functools.cached_property
    def api(self) -> Api:
        return Api(str(self.settings.project))

    def _look(self, zone: str, *, thoroughly: bool) -> PodResources:
        return inventory.look(self.api, self.name, zone, thoroughly=thoroughly)

    def _look_everywhere(self) -> list[PodResources]:
        return inventory.named_anywhere(self.api, self.name)

    @staticmethod
    def nothing(name: str, zone: str) -> PodResources:
        return PodResources(name, zone)

    @property
    def size(self) -> int:
        resources, accelerator = self.resources, self.settings.accelerator
        if resources.state == READY or not accelerator:
            return sum(len(node.worker_endpoints) for node in resources.nodes)
        return parse_accelerator(accelerator).hosts * resources.slices  # to come, or that there were

    @property
    def is_one_slice_of_many(self) -> bool:
        return any(node.multislice_node and node.short_name == self.name for node in self.resources.nodes)

    @property
    def machines(self) -> list[int]:
        return [node.id for node in self.resources.nodes]

    def _is_worth_waiting_for(self) -> bool:
        """A request that cannot be filled is SUSPENDING for a while, and only then FAILED with its cause."""
        resources = self.resources
        return resources.is_coming or (resources.state != READY and resources.is_suspending)

    def preemption(self) -> PodPreempted:
        resources = self.resources
        headline = f"{self.ref} is {'SUSPENDED' if resources.state == READY else resources.state}"
        if resources.is_being_repaired:
            return PodPreempted(f"{headline}. {resources.cause}", hint="`podctl resume` waits for that.")
        message = f"{headline}: its machines are gone. {resources.cause or ''}".strip()
        return PodPreempted(message, hint=self._how_to_make_again)

    @property
    def _how_to_make_again(self) -> str:
        if self.settings.order and not self.resources.live_nodes:
            return f"`podctl pod create {self.name}` makes it again."
        return f"Delete it with `podctl pod delete {self.name}`, and make another with `podctl pod create`."

    def require_ready(self) -> None:
        resources, name, state = self.resources, self.name, self.resources.state
        if failure := resources.failure:
            refusal = Refused.of(f"get {name} in {resources.zone}", failure.code, resources.cause)
            if resources.live_nodes:
                refusal.hint = (
                    f"`podctl pod delete {name}` deletes the slices that were made. Then try again."
                )
            raise refusal
        if (state in PREEMPTED or resources.is_taken_away) and not resources.is_being_repaired:
            raise self.preemption()
        if state != READY:
            start = f"Start it: gcloud compute tpus tpu-vm start {name} --zone {resources.zone}"
            broken = f"Cloud TPU gives that state after a failed repair. {self._how_to_make_again}"
            raise self._not_ready({"STOPPED": start, UNKNOWN: broken}.get(state))
        if not all(node.worker_endpoints for node in resources.nodes):
            raise WorkError(f"Cloud TPU lists no workers for {name} yet.", hint="Try again in a while.")

    def workers_of(self, machines: list[int], *, were_lost: bool) -> list[Worker]:
        resources = self.refresh(thoroughly=were_lost)
        if machines and self.machines != machines:
            hint = f"If {self.name} has not been made again, `podctl pod create` does that."
            # A preemption leaves a node or a request behind.
            kind = PodDeleted if resources.is_empty else PodPreempted
            raise kind(f"The machines of {self.name} that ran it no longer exist.", hint=hint)
        if resources.is_taken_away:
            raise self.preemption()
        return self.workers()

    def deletion_urls(self) -> list[str]:
        resources = self.check_deletable()
        return list(map(self.api.deletion_url, resources.live_requests or resources.nodes))

    def deletion_right(self) -> DeletionRight:
        """The permission for nodes covers their queued resources too."""
        return self._deletion_right(self.deletion_urls()[0], "tpu.nodes.delete", "roles/tpu.admin")

    def check_deletable(self, chosen: Choice = lambda _: True) -> PodResources:
        """What it holds, with only the `chosen` requests."""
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
        vms_of = functools.partial(guests.vms_of, self.api, needs_names=self.settings.route == "iap")
        with ThreadPoolExecutor(8) as pool:
            by_node = pool.map(vms_of, nodes, range(len(nodes)))
            holders = [
                KeyHolder(node.short_name, node.metadata, functools.partial(self._change_metadata, node))
                for node in nodes
            ]
            return Access(self.api, holders, self.settings.user), [vm for vms in by_node for vm in vms]

    def _change_metadata(self, stale: Node, change: MetadataChange) -> None:
        if (node := self.api.node(stale.zone, stale.short_name)) and (metadata := change(node.metadata)):
            self.api.set_metadata(node, metadata)
