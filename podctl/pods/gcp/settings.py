"""What is stored about a pod in Google Cloud."""

from typing import Literal, Self

from pydantic import BaseModel

from podctl.pods.reference import PodRef
from podctl.pods.settings import SshSettings, pod_folder, settings_path

ANY_RESERVATION = "-"
_DELETED = "deleted.json"


class Order(BaseModel):
    """What `pod create` asks for."""

    accelerator: str
    runtime_version: str | None = None  # Compute Engine: the boot image
    slices: int = 1
    spot: bool = False
    flex_start: bool = False
    max_run_hours: int | None = None  # with flex-start
    reservation: str | None = None  # a name, a full resource name, or `ANY_RESERVATION`
    external_ips: bool = True
    service_account: str | None = None
    network: str | None = None
    subnetwork: str | None = None
    startup_script: str | None = None  # the script's text, so that its file is no longer needed
    disk_gib: int | None = None

    def __str__(self) -> str:
        count = f"{self.slices} x " if self.slices > 1 else ""
        terms = {", spot": self.spot, ", flex-start": self.flex_start, ", reserved": self.reservation}
        return f"{count}{self.accelerator}{''.join(term for term, applies in terms.items() if applies)}"


class GcpSettings(SshSettings):
    project: str | None = None
    zone: str | None = None
    route: Literal["external", "internal", "iap"] | None = None
    user: str | None = None
    order: Order | None = None
    instances: list[str] = []  # a group's VMs, by worker number

    @classmethod
    def load_even_if_deleted(cls, name: str) -> Self | None:
        return cls.load(settings_path(name)) or cls.load(pod_folder(name) / _DELETED)


def mark_deleted(pod: PodRef) -> None:
    """Take a deleted pod off the list, and keep its settings for `pod create`."""
    stored, folder = GcpSettings.load(settings_path(pod.name)), pod_folder(pod.name)
    if stored is None or PodRef(pod.name, stored.zone, stored.project, stored.kind) != pod:
        return  # The stored pod is a different one with the same name.
    stored.save(folder / _DELETED)
    for path in (settings_path(pod.name), folder / "known_hosts"):
        path.unlink(missing_ok=True)
