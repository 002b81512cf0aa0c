"""A pod in Google Cloud. podctl stores its zone, but looks up its addresses each time."""

import abc
import contextlib
import dataclasses
import functools
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from podctl.notices import notify
from podctl.pods import CLOUD_KINDS
from podctl.pods.gcp import gcloud
from podctl.pods.gcp.access import Access, gcloud_key, public_key
from podctl.pods.gcp.api import UNKNOWN, GcpApi, backoff, polls
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import GcpSettings, Order
from podctl.pods.host_names import Host
from podctl.pods.pod import DeletionPermission, Pod, PodPreempted, PodSummary, not_in_cloud
from podctl.pods.reference import PodRef, check_places
from podctl.pods.settings import check_pod_name
from podctl.pods.ssh_config import resolve_hosts
from podctl.pods.workers import Worker
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError, UserError, WorkError

READY, NOT_FOUND, FAILED, REPAIRING = "READY", "NOT_FOUND", "FAILED", "REPAIRING"
WAITING = "WAITING_FOR_RESOURCES"
CLOUD_NAME = re.compile(r"[a-z]([a-z0-9-]*[a-z0-9])?")

_BOOTED, _KEY_PUBLISHED = "booted", "key-published"
_METADATA_SERVER = "metadata.google.internal"
# This is a guess. Google does not say how long sshd, the TPU's device files or a new SSH key take to work.
_SECONDS_TO_SETTLE = 120
_SECONDS_TO_DELETE = 3600
_SECONDS_FOR_IAP = 50  # gcloud starts slowly, and there is one for each worker


class Resources(Protocol):
    """The cloud resources that one zone has under a pod's name, and the state that follows from them."""

    name: str
    zone: str

    def __init__(self, name: str, zone: str) -> None:
        """Describe a pod that does not exist."""

    @property
    def is_empty(self) -> bool: ...
    @property
    def accelerator(self) -> str | None: ...
    @property
    def slices(self) -> int: ...
    @property
    def state(self) -> str: ...
    @property
    def cause(self) -> str | None: ...
    @property
    def is_spot(self) -> bool: ...
    @property
    def is_pending(self) -> bool: ...
    @property
    def is_alive(self) -> bool: ...
    @property
    def is_unhealthy(self) -> bool: ...  # It has a fault from which it may still recover.
    @property
    def is_lost(self) -> bool: ...  # It will not be ready again by itself.
    @property
    def is_suspending(self) -> bool: ...
    @property
    def refusal(self) -> Refused | None: ...


A = TypeVar("A", bound=GcpApi)
R = TypeVar("R", bound=Resources)


def as_sentences(clauses: Iterable[str]) -> str | None:
    """Join the distinct clauses into the `cause` of a pod's state."""
    return " ".join(f"{clause.rstrip('.')}." for clause in dict.fromkeys(clauses) if clause) or None


@dataclasses.dataclass(frozen=True)
class Vm:
    internal_address: str
    external_address: str
    host_key_alias: str  # names the machine, because addresses are reused by other pods
    host_keys: tuple[str, ...]  # the SSH host keys that the VM has published
    instance: str  # its name in Compute Engine, for IAP
    zone: str
    slice: int


class GcpPod(Pod, Generic[A, R]):
    KIND: ClassVar[str]
    api_class: type[A]
    resources_class: type[R]
    look: Callable[[A, str, str, bool], R]  # takes a name, a zone, and whether to look thoroughly
    survey: Callable[[A, str | None, str | None], list[R]]  # takes a zone and a name; None means any
    settings: GcpSettings

    def __init__(self, name: str, settings: GcpSettings, *, may_have_moved: bool = False) -> None:
        """`may_have_moved` means that the zone in `settings` is only the first place to look."""
        super().__init__(name, settings)
        self._may_have_moved = may_have_moved
        self._resources: R | None = None

    @classmethod
    def named(cls, pod: PodRef, *, may_have_moved: bool = False) -> Self:
        """Build the pod from any stored settings of this name, even a deleted pod's. It need not exist."""
        settings = GcpSettings.load_even_if_deleted(check_pod_name(pod.name)) or GcpSettings(kind=cls.KIND)
        if settings.kind not in CLOUD_KINDS:
            raise not_in_cloud(pod.name)
        if settings.kind != cls.KIND or (pod.project and pod.project != settings.project):
            settings.kind, settings.order = cls.KIND, None  # The stored order was for a different pod.
        settings.project = pod.project or settings.project or gcloud.default_project()
        settings.zone = pod.zone or settings.zone or gcloud.setting("compute", "zone")
        if not settings.project:
            raise gcloud.no_project_error()
        check_places(settings.zone, settings.project)
        return cls(pod.name, settings, may_have_moved=may_have_moved)

    @functools.cached_property
    def api(self) -> A:
        return self.api_class(str(self.settings.project))

    @abc.abstractmethod
    def check_deletable(self) -> R:
        """Return all of the pod's resources in its zone. Refuse if it is only a part of a larger pod."""

    @abc.abstractmethod
    def require_ready(self) -> None: ...

    @abc.abstractmethod
    def _access_and_vms(self) -> tuple[Access, Sequence[Vm]]:
        """Return the pod's SSH access, and its VMs in worker order."""

    @property
    def ref(self) -> PodRef:
        return PodRef(self.name, self.settings.zone, self.settings.project, self.KIND)

    @property
    def is_ours(self) -> bool:
        return self.settings.order is not None

    @property
    def resources(self) -> R:
        return self._resources or self.refresh()

    def refresh(self, *, thoroughly: bool = False) -> R:
        zone = self.settings.zone
        if self._may_have_moved or zone is None:
            resources = self._search(zone)
            self._may_have_moved = False
        else:
            resources = self.look(self.api, self.name, zone, thoroughly)
        if zone and resources.zone != zone and (self.folder / "pod.json").exists():
            notify(f"{self.name} is now in {resources.zone}, and no longer in {zone}.")
        self.set_resources(resources)
        return resources

    def _search(self, likely_zone: str | None) -> R:
        try:
            if likely_zone and (likely := self.look(self.api, self.name, likely_zone, False)).is_alive:
                return likely
        except Refused as refusal:
            if refusal.is_api_off or not refusal.may_be_the_zone:
                raise
        namesakes = self.survey(self.api, None, self.name)
        namesakes.sort(key=lambda namesake: namesake.zone != likely_zone)
        alive = [namesake for namesake in namesakes if namesake.is_alive]
        if len(alive) > 1:
            zones = ", ".join(namesake.zone for namesake in alive)
            raise RequestError(
                f"There is a pod named '{self.name}' in each of {zones}.", hint="Choose one with --zone."
            )
        return next(iter(alive or namesakes), None) or self.resources_class(self.name, likely_zone or "")

    def set_resources(self, resources: R) -> None:
        self._resources = resources
        self.settings.zone = resources.zone or None
        with contextlib.suppress(RequestError):  # A generation that podctl does not know is still usable.
            self.settings.accelerator = parse_accelerator(resources.accelerator or "").name

    @property
    def slices(self) -> int:
        return self.resources.slices

    @property
    def is_spot(self) -> bool:
        return self.resources.is_spot or bool(self.settings.order and self.settings.order.spot)

    @property
    def metadata_server(self) -> str | None:
        return super().metadata_server or (_METADATA_SERVER if self.api.is_google_endpoint else None)

    @property
    def key(self) -> Path:
        return self.settings.identity or gcloud_key()

    def summary(self) -> PodSummary:
        resources = self.resources  # Finding them may update the settings.
        return {
            **super().summary(),
            "slices": self.slices,
            "state": resources.state,
            "cause": resources.cause,
        }

    def stored_summary(self, size: int = 0) -> PodSummary:
        return {
            **super().stored_summary(size),
            "project": self.settings.project,
            "zone": self.settings.zone,
            "slices": 0,
            "state": UNKNOWN,
            "cause": None,
        }

    def remember_location(self) -> None:
        if not self.resources.is_empty:
            self.save()

    def wait_until_ready(self, report: Callable[[str], None]) -> None:
        if not self.resources.is_pending:
            return
        for _ in backoff():
            try:
                resources = self.refresh()
            except UserError as error:  # A wait of hours must survive an outage of the network or the API.
                if error.exit_status == RequestError.exit_status:
                    raise
                report(error.message)
                continue
            # A request that cannot be filled is SUSPENDING for a while, and only then FAILED with its cause.
            if not (resources.is_pending or (resources.is_suspending and resources.state != READY)):
                break
            report(self.condition)
        self.require_ready()
        self.record_boot()

    @property
    def condition(self) -> str:
        """Return the pod's state, followed by its cause if it has one."""
        resources = self.resources
        return f"{resources.state}. {resources.cause}" if resources.cause else resources.state

    def record_boot(self) -> None:
        """Record that the VMs have just booted, so that failed connections are retried for a while."""
        self._mark(_BOOTED)

    def workers(self) -> list[Worker]:
        self.require_ready()
        return self._workers(publishes_key=True)

    @property
    def state_that_keeps_disks(self) -> str | None:
        resources = self.resources
        return None if resources.state == READY or resources.is_lost else resources.state

    def describe_workers(self) -> list[Worker]:
        return self._workers(publishes_key=False) if self.resources.state == READY else []

    def change_access(self, changes: Mapping[str, Any]) -> None:
        changed = {key: value for key, value in changes.items() if value}
        self.settings = self.settings.model_copy(update=changed)
        if changes.get("route") and not changes.get("jump"):
            self.settings.jump = None
        elif changes.get("jump"):
            self.settings.route = changes.get("route")
        self.settings.check_files()

    def name_taken(self) -> RequestError:
        """Return the error for a `pod create` whose name is in use."""
        delete = f"`podctl pod delete {self.name}`"
        use = f"Use it with --pod {self.name}, or {delete}."
        return RequestError(
            f"There is already a pod named '{self.name}' in {self.resources.zone}: it is {self._status}",
            hint=f"{delete} deletes all of it." if self.resources.is_lost else use,
        )

    def record_order(self, order: Order) -> None:
        """Store the order. Call this before sending it, so that an interrupted request is not forgotten."""
        self.settings.order, self.settings.accelerator = order, parse_accelerator(order.accelerator).name
        self.save()

    def deletion_polls(self) -> Iterator[None]:
        return polls(
            _SECONDS_TO_DELETE,
            lambda: WorkError(f"{self.name} is still {self.resources.state}.", hint="Delete it again later."),
        )

    def _deletion_permission(self, url: str, permission: str, role: str) -> DeletionPermission:
        project = self.settings.project
        return DeletionPermission(
            permission,
            test_url=f"{gcloud.endpoint('cloudresourcemanager')}/projects/{project}:testIamPermissions",
            pod_url=url.partition("?")[0],
            how_to_grant=f"Run `gcloud projects add-iam-policy-binding {project} --role {role} "
            "--member serviceAccount:EMAIL`. The default account is "
            "PROJECT_NUMBER-compute@developer.gserviceaccount.com. The VMs need the scope cloud-platform.",
        )

    @property
    def _status(self) -> str:
        """Return the pod's state and its cause, as the end of a message."""
        return self.condition if self.resources.cause else f"{self.condition}."

    @property
    def _how_to_make_again(self) -> str:
        if self.settings.order and not self.resources.is_alive:
            return f"`podctl pod create {self.name}` makes it again."
        return f"Delete it with `podctl pod delete {self.name}`, and make another with `podctl pod create`."

    def _preempted(self, state: str, cause: str | None) -> PodPreempted:
        message = f"{self.ref} is {state}: its machines are gone. {cause or ''}"
        return PodPreempted(message.strip(), hint=self._how_to_make_again)

    def _machines_changed(self, error: type[PodPreempted], hint: str) -> PodPreempted:
        return error(f"The machines of {self.name} that ran it no longer exist.", hint=hint)

    def _not_ready(self, hint: str | None = None) -> WorkError:
        resources, name = self.resources, self.name
        if resources.state == NOT_FOUND:
            forget = f"`podctl pod rm {name}` forgets it."
            hint = self._how_to_make_again if self.settings.order else forget
            return WorkError(f"{name} no longer exists in the project {self.settings.project}.", hint=hint)
        if resources.is_pending:
            hint = "Try again once it is READY. `podctl launch` waits for that."
        return WorkError(f"{name} in {resources.zone} is {self._status}", hint=hint)

    def _mark(self, event: str) -> None:
        """Record the event's time on disk, since the next command may start before the workers are ready."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / event).touch()

    def _settled_after(self, event: str) -> float:
        try:
            return min((self.folder / event).stat().st_mtime, time.time()) + _SECONDS_TO_SETTLE
        except FileNotFoundError:
            return 0

    def _workers(self, *, publishes_key: bool) -> list[Worker]:
        settings = self.settings
        access, vms = self._access_and_vms()
        if publishes_key and access.publish(public_key(self.key)):
            self._mark(_KEY_PUBLISHED)
        if settings.route in ("internal", "iap") or settings.jump:
            hosts = [Host(vm.internal_address, access.user) for vm in vms]
        else:
            hosts = [Host(vm.external_address or vm.internal_address, access.user) for vm in vms]
        resolved = resolve_hosts(hosts, settings, self.folder)
        iap_login = gcloud.login_digest() if settings.route == "iap" else None
        workers = []
        for worker, vm in zip(resolved, vms, strict=True):
            worker = dataclasses.replace(
                worker,
                slice=vm.slice,
                identity_files=(self.key,),
                host_key_alias=vm.host_key_alias,
                users_known_hosts=(),
                published_host_keys=vm.host_keys,
                internal_address=vm.internal_address,
                booting_until=self._settled_after(_BOOTED),
                key_pending_until=self._settled_after(_KEY_PUBLISHED),
            )
            workers.append(_through_iap(worker, vm, settings, iap_login) if iap_login else worker)
        return workers


def _through_iap(worker: Worker, vm: Vm, settings: GcpSettings, login: str) -> Worker:
    if not (program := shutil.which("gcloud")):
        raise RequestError("IAP needs the `gcloud` command.", hint="Install the Google Cloud CLI.")
    command = [
        # It is unconfirmed that this command reaches a TPU VM without gcloud's alpha component. gcloud's
        # source takes the same path for its own TPU tunnels.
        *(program, "compute", "start-iap-tunnel", vm.instance, str(worker.port), "--listen-on-stdin"),
        # Its standard input is the SSH connection, so it must not prompt.
        *("--quiet", "--verbosity=warning", f"--project={settings.project}", f"--zone={vm.zone}"),
    ]
    return dataclasses.replace(
        worker,
        proxy_command=shlex.join(command),
        gateway=None,
        proxy_settings=login,
        proxy_seconds=_SECONDS_FOR_IAP,
    )
