"""A pod that the Cloud TPU API knows. Its zone is remembered, and its addresses are asked for each time."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from podctl.notices import notify
from podctl.pods.cloud import guests, inventory
from podctl.pods.cloud.access import Access, gcloud_key, public_key
from podctl.pods.cloud.api import Api, pauses
from podctl.pods.cloud.inventory import COMING, NOT_FOUND, PREEMPTED, READY, PodResources
from podctl.pods.cloud.schema import QueuedResource
from podctl.pods.cloud.settings import CloudSettings
from podctl.pods.google import gcloud
from podctl.pods.google.refusals import Refused
from podctl.pods.pod import Pod, PodDeleted, PodPreempted, not_in_cloud
from podctl.pods.reference import PodRef, check_places
from podctl.pods.settings import check_pod_name
from podctl.pods.ssh_config.host_names import Host
from podctl.pods.ssh_config.resolve import resolve_hosts
from podctl.pods.workers import Worker
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError, UserError, WorkError

Choice = Callable[[QueuedResource], bool]

_BOOTED, _KEY_PUBLISHED = "booted", "key-published"
_METADATA_SERVER = "metadata.google.internal"
_SECONDS_TO_SETTLE = 120


class CloudPod(Pod):
    settings: CloudSettings

    def __init__(self, name: str, settings: CloudSettings, *, may_have_moved: bool = False) -> None:
        """With `may_have_moved`, the zone in `settings` is only where to look first."""
        super().__init__(name, settings)
        self._may_have_moved = may_have_moved
        self._resources: PodResources | None = None

    @classmethod
    def named(cls, pod: PodRef, *, may_have_moved: bool = False) -> Self:
        """With the settings of an earlier pod of this name, even a deleted one. It need not exist."""
        settings = CloudSettings.of(check_pod_name(pod.name)) or CloudSettings()
        if settings.kind != "cloud":
            raise not_in_cloud(pod.name)
        if pod.project and pod.project != settings.project:
            settings.order = None  # podctl did not make the pod of this name that is there.
        settings.project = pod.project or settings.project or gcloud.default_project()
        settings.zone = pod.zone or settings.zone or gcloud.default_zone()
        if not settings.project:
            raise gcloud.no_project_error()
        check_places(settings.zone, settings.project)
        return cls(pod.name, settings, may_have_moved=may_have_moved)

    @property
    def ref(self) -> PodRef:
        return PodRef(self.name, self.settings.zone, self.settings.project)

    @property
    def is_ours(self) -> bool:
        return self.settings.order is not None

    @functools.cached_property
    def api(self) -> Api:
        return Api(str(self.settings.project))

    @property
    def resources(self) -> PodResources:
        return self._resources or self.refresh()

    def refresh(self, *, thoroughly: bool = False) -> PodResources:
        zone = self.settings.zone
        if self._may_have_moved or zone is None:
            found = inventory.search(self.api, self.name, zone) or PodResources(self.name, zone or "")
            self._may_have_moved = False
        else:
            found = inventory.look(self.api, self.name, zone, thoroughly=thoroughly)
        if zone and found.zone != zone and (self.folder / "pod.json").exists():
            notify(f"{self.name} is now in {found.zone}, and no longer in {zone}.")
        self.take(found)
        return found

    def take(self, resources: PodResources) -> None:
        self._resources = resources
        self.settings.zone = resources.zone or None
        with contextlib.suppress(RequestError):  # A generation newer than the table can still be driven.
            self.settings.accelerator = parse_accelerator(resources.accelerator or "").name

    @property
    def size(self) -> int:
        resources, accelerator = self.resources, self.settings.accelerator
        if resources.state == READY or not accelerator:
            return sum(len(node.worker_endpoints) for node in resources.nodes)
        return parse_accelerator(accelerator).hosts * resources.slices  # to come, or that there were

    @property
    def slices(self) -> int:
        return self.resources.slices

    @property
    def is_one_slice_of_many(self) -> bool:
        return any(node.multislice_node and node.short_name == self.name for node in self.resources.nodes)

    @property
    def machines(self) -> list[int]:
        return [node.id for node in self.resources.nodes]

    def summary(self) -> dict[str, Any]:
        facts = {"slices": self.slices, "state": self.resources.state, "cause": self.resources.cause}
        return {**super().summary(), **self.settings.model_dump(include={"project", "zone"}), **facts}

    def remember_place(self) -> None:
        if not self.resources.is_empty:
            self.save()

    def wait_until_ready(self, report: Callable[[str], None]) -> None:
        if self.resources.state not in COMING:
            return
        for _ in pauses():
            try:
                resources = self.refresh()
            except UserError as error:  # A wait of hours must outlast a lapse of the network or the API.
                if error.exit_status == RequestError.exit_status:
                    raise
                report(error.message)
                continue
            # A request that cannot be filled is SUSPENDING for a while, and only then FAILED with its cause.
            if resources.state not in COMING and (resources.state == READY or not resources.is_suspending):
                break
            report(f"{resources.state}. {resources.cause}" if resources.cause else resources.state)
        self.require_ready()
        self.note_boot()

    def note_boot(self) -> None:
        """For a while, its workers may not answer yet."""
        self._mark(_BOOTED)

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

    @property
    def is_spot(self) -> bool:
        return self.resources.is_spot or bool(self.settings.order and self.settings.order.spot)

    @property
    def metadata_server(self) -> str | None:
        return super().metadata_server or (_METADATA_SERVER if self.api.is_googles else None)

    def require_ready(self) -> None:
        resources, name = self.resources, self.name
        state, again = resources.state, self._how_to_make_again
        if failure := resources.failure:
            refusal = Refused.of(f"get {name} in {resources.zone}", failure.code, resources.cause)
            if resources.live_nodes:
                refusal.hint = (
                    f"`podctl pod delete {name}` deletes the slices that were made. Then try again."
                )
            raise refusal
        if (state in PREEMPTED or resources.is_taken_away) and not resources.is_being_repaired:
            raise self.preemption()
        if state == NOT_FOUND:
            raise WorkError(
                f"{name} no longer exists in the project {self.settings.project}.",
                hint=again if self.settings.order else f"`podctl pod rm {name}` forgets it.",
            )
        if state != READY:
            hint = "Try again once it is READY. `podctl launch` waits for that." if state in COMING else None
            if state == "STOPPED":
                hint = f"Start it: gcloud compute tpus tpu-vm start {name} --zone {resources.zone}"
            raise WorkError(
                f"{name} in {resources.zone} is {state}. {resources.cause or ''}".strip(), hint=hint
            )
        if not all(node.worker_endpoints for node in resources.nodes):
            raise WorkError(f"Cloud TPU lists no workers for {name} yet.", hint="Try again in a while.")

    def workers(self) -> list[Worker]:
        self.require_ready()
        return self._workers(publishes_key=True)

    def describe_workers(self) -> list[Worker]:
        return self._workers(publishes_key=False) if self.resources.state == READY else []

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

    def change_access(self, changes: Mapping[str, Any]) -> None:
        self.settings = self.settings.model_copy(
            update={key: value for key, value in changes.items() if value}
        )
        if changes.get("route") and not changes.get("jump"):
            self.settings.jump = None
        elif changes.get("jump"):
            self.settings.route = changes.get("route")
        self.settings.check_files()

    def deletion_urls(self) -> list[str]:
        resources = self.check_deletable()
        return list(map(self.api.deletion_url, resources.live_requests or resources.nodes))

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

    @property
    def _key(self) -> Path:
        return self.settings.identity or gcloud_key()

    def _mark(self, event: str) -> None:
        """On disk, because the next command may come before the workers have caught up."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / event).touch()

    def _settled_after(self, event: str) -> float:
        try:
            return min((self.folder / event).stat().st_mtime, time.time()) + _SECONDS_TO_SETTLE
        except FileNotFoundError:
            return 0

    def _workers(self, *, publishes_key: bool) -> list[Worker]:
        settings, nodes = self.settings, self.resources.nodes
        uses_iap = settings.route == "iap"
        with ThreadPoolExecutor(8) as pool:
            asked = pool.map(lambda node: guests.of_node(self.api, node, needs_names=uses_iap), nodes)
            access = Access(self.api, nodes, settings.user)
            published = list(asked)
        if publishes_key and access.publish(public_key(self._key)):
            self._mark(_KEY_PUBLISHED)
        places = [
            (number, place, endpoint)
            for number, node in enumerate(nodes)
            for place, endpoint in enumerate(node.worker_endpoints)
        ]
        is_inside = settings.route in ("internal", "iap") or settings.jump
        hosts = [
            Host((not is_inside and endpoint.access_config.external_ip) or endpoint.ip_address, access.user)
            for _, _, endpoint in places
        ]
        resolved = resolve_hosts(hosts, settings, self.folder / "known_hosts", settings.jump)
        workers = []
        for worker, (number, place, endpoint) in zip(resolved, places, strict=True):
            guest = published[number][place]
            worker = dataclasses.replace(
                worker,
                slice=number,
                identity_files=(self._key,),
                # Addresses pass from pod to pod, so a key belongs to the node, and a new node has new keys.
                host_key_alias=f"tpu.{nodes[number].id}-{place}",
                users_known_hosts=(),
                published_host_keys=guest.host_keys,
                internal_address=endpoint.ip_address,
                booting_until=self._settled_after(_BOOTED),
                key_pending_until=self._settled_after(_KEY_PUBLISHED),
            )
            workers.append(guests.through_iap(worker, guest, settings) if uses_iap else worker)
        return workers
