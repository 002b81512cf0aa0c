"""How a command or a run's record names a pod."""

import re
from dataclasses import dataclass

from trainer.spec.errors import RequestError

_PLACE = re.compile(r"[a-z0-9][a-z0-9.:-]*")


@dataclass(frozen=True)
class PodRef:
    name: str
    zone: str | None = None
    project: str | None = None
    kind: str | None = None  # only in a cloud, where each API has its own names. None: search both.

    @property
    def is_in_cloud(self) -> bool:
        """Return whether a provider can replace or delete the pod. This is valid only for a resolved pod."""
        return bool(self.zone or self.project)

    def __str__(self) -> str:
        return f"{self.name} in {self.zone}" if self.zone else self.name


def check_places(zone: str | None, project: str | None) -> None:
    """Refuse a malformed zone or project, because both become parts of a URL."""
    for noun, value, example in (("zone", zone, "us-central2-b"), ("project", project, "my-project")):
        if value and not _PLACE.fullmatch(value):
            raise RequestError(f"'{value}' is not a {noun}.", hint=f"Write one like {example}.")


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]
