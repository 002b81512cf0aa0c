"""The base class of all pods, and the JSON that describes one."""

import abc
import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from podctl.home import home, write_private
from podctl.pods.reference import PodRef
from podctl.pods.settings import PodSettings, name_taken, pod_folder, settings_path
from podctl.pods.workers import Worker, WorkerSummary
from trainer.spec.errors import RequestError, WorkError


class PodSummary(TypedDict):
    """`podctl pod ls --json` prints a list of pods. Only those in Google Cloud have the last five fields."""

    name: str
    """The pod's name."""
    size: int
    """The number of workers. 0 if Google Cloud was not asked or did not answer."""
    kind: str
    """`local`, `hosts` (a list of SSH hosts), `cloud` (the Cloud TPU API) or `compute` (Compute Engine)."""
    storage: str | None
    """The folder or bucket for its runs' checkpoints, if one was set."""
    accelerator: str | None
    """The TPU type of one slice, such as `v6e-16`. Null if it has none, or podctl does not know it."""
    project: NotRequired[str | None]
    """The Google Cloud project."""
    zone: NotRequired[str | None]
    """The zone."""
    slices: NotRequired[int]
    """The number of slices. 0 if Google Cloud was not asked or did not answer."""
    state: NotRequired[str]
    """The Cloud TPU API's own state, or a Compute Engine state as listed under `pod show`. It is
    `NOT_FOUND` if the pod no longer exists, and `UNKNOWN` with `--offline` or if the API failed."""
    cause: NotRequired[str | None]
    """Why the pod is not ready. Null if it is ready, or if nothing is known beyond its state."""


class PodDetails(PodSummary):
    """`podctl pod show NAME --json` prints one object."""

    workers: list[WorkerSummary]
    """How each worker is reached. The list is empty while the pod has no machines running."""


class PodPreempted(WorkError):
    """The pod's machines are permanently gone, with everything that ran on them."""


class PodDeleted(PodPreempted):
    """Nothing is left of the pod, which means that somebody deleted it on purpose."""


class DeletionPermission(NamedTuple):
    """What a worker needs in order to test whether its service account may delete the pod."""

    permission: str
    test_url: str  # the URL of the project's `testIamPermissions` method
    pod_url: str
    how_to_grant: str


def not_in_cloud(name: str) -> RequestError:
    return RequestError(f"{name} is not a pod in Google Cloud.", hint=f"`podctl pod rm {name}` forgets it.")


class Pod(abc.ABC):
    is_local = False

    def __init__(self, name: str, settings: PodSettings) -> None:
        self.name, self.settings = name, settings

    @property
    def ref(self) -> PodRef:
        return PodRef(self.name)

    @property
    def folder(self) -> Path:
        return pod_folder(self.name)

    @property
    def is_ours(self) -> bool:
        """Return whether podctl created the pod."""
        return False

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    def slices(self) -> int:
        return 1

    @property
    def is_one_slice_of_many(self) -> bool:
        return False

    @property
    def machines(self) -> list[int]:
        """Return the machines' ids, which change if the pod is created again. Some kinds have none."""
        return []

    @property
    def state_that_keeps_disks(self) -> str | None:
        """Return the pod's state, such as `STOPPED`, if its workers are down but their disks may return."""
        return None

    @property
    def is_spot(self) -> bool:
        return False

    @property
    def metadata_server(self) -> str | None:
        """Return the host that the workers poll for maintenance notices."""
        return os.environ.get("PODCTL_METADATA_HOST") or None

    @abc.abstractmethod
    def workers(self) -> list[Worker]:
        """Return the workers with their current addresses. This starts a pod that starts on demand."""

    @abc.abstractmethod
    def describe_workers(self) -> list[Worker]:
        """Return the workers without starting or changing anything. The list may therefore be empty."""

    def workers_for_run(self, machines: list[int], *, were_lost: bool) -> list[Worker]:
        """Return the workers of a run that started on `machines`. Raise `PodPreempted` if those are gone."""
        return self.workers()

    def summary(self) -> PodSummary:
        size = self.size  # This may update the settings, so it goes first.
        return self.stored_summary(size)

    def stored_summary(self, size: int = 0) -> PodSummary:
        """Describe the pod by its settings alone, without asking its provider."""
        return {
            "name": self.name,
            "size": size,
            "kind": self.settings.kind,
            "storage": self.settings.storage,
            "accelerator": self.settings.accelerator,
        }

    def details(self) -> PodDetails:
        workers = [worker.summary() for worker in self.describe_workers()]
        return {**self.summary(), "workers": workers}

    def remember_location(self) -> None:  # noqa: B027 (most pods are where they were added)
        """Save where the pod was found, so that the next command does not search for it."""

    def wait_until_ready(self, report: Callable[[str], None]) -> None:  # noqa: B027 (most pods always are)
        """Wait until the pod's machines exist, and `report` their state meanwhile."""

    def remove(self) -> None:
        """Forget the pod."""
        shutil.rmtree(self.folder)

    def release(self) -> None:  # noqa: B027 (most pods start nothing)
        """Stop whatever `workers` started, as soon as nobody is using it."""

    def save(self) -> None:
        self.settings.save(settings_path(self.name))

    def remember_as_last(self) -> None:
        with contextlib.suppress(OSError):  # `exec` must work on a full disk, to free some space.
            write_private(home() / "last-pod", self.name.encode())

    # Only pods in a cloud implement the methods below.

    def change_access(self, changes: Mapping[str, Any]) -> None:
        """Change how the workers are reached, for `pod add` without hosts. A None keeps its setting."""
        raise name_taken(self.name)

    def deletion_urls(self) -> list[str]:
        """Return the API URLs that a worker calls to delete its own pod."""
        raise not_in_cloud(self.name)

    def deletion_permission(self) -> DeletionPermission:
        raise not_in_cloud(self.name)
