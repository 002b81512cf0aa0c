"""What is stored about a Cloud TPU pod."""

from typing import Literal, Self

from pydantic import BaseModel

from podctl.pods.reference import PodRef
from podctl.pods.settings import SshSettings, pod_folder, settings_path


class Order(BaseModel):
    """What `pod create` asks Cloud TPU for."""

    accelerator: str
    runtime_version: str | None = None
    slices: int = 1
    spot: bool = False
    reservation: str | None = None  # a name, a full resource name, or "-" for any of the project's
    external_ips: bool = True
    service_account: str | None = None
    network: str | None = None
    subnetwork: str | None = None
    startup_script: str | None = None  # its text, so that the file may go away

    def __str__(self) -> str:
        count = f"{self.slices} x " if self.slices > 1 else ""
        capacity = ", spot" if self.spot else ", reserved" if self.reservation else ""
        return f"{count}{self.accelerator}{capacity}"


_DELETED = "deleted.json"


class CloudSettings(SshSettings):
    kind: str = "cloud"
    project: str | None = None
    zone: str | None = None
    route: Literal["external", "internal", "iap"] | None = None
    user: str | None = None
    order: Order | None = None

    @classmethod
    def of(cls, name: str) -> Self | None:
        """Of the pod of this name, even a deleted one."""
        return cls.load(settings_path(name)) or cls.load(pod_folder(name) / _DELETED)


def mark_deleted(pod: PodRef) -> None:
    """Take a deleted pod off the list, and keep its settings for `pod create`."""
    stored, folder = CloudSettings.load(settings_path(pod.name)), pod_folder(pod.name)
    if stored is None or (stored.zone, stored.project) != (pod.zone, pod.project):
        return  # It was a namesake elsewhere.
    stored.save(folder / _DELETED)
    for path in (settings_path(pod.name), folder / "known_hosts"):
        path.unlink(missing_ok=True)
