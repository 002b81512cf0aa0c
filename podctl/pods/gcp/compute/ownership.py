"""What podctl makes says so in its description, so that any machine can tell what belongs to a pod."""

import hashlib
import re
from typing import NamedTuple

from podctl.pods.gcp.compute.schema import Resource

_DESCRIPTION = re.compile(r"Made by podctl for the pod (\S+) in (\S+?)(?:, to resume the run (\w+))?\.")


class Owner(NamedTuple):
    pod: str
    zone: str
    run_id: str | None = None  # if a watcher asked for it

    @property
    def description(self) -> str:
        run = f", to resume the run {self.run_id}" if self.run_id else ""
        return f"Made by podctl for the pod {self.pod} in {self.zone}{run}."

    @property
    def part_name(self) -> str:
        """Of its template and its policy. They are regional, and each zone may have a pod of this name."""
        return f"{part_prefix(self.pod)}{hashlib.sha256(f'{self.zone}/{self.pod}'.encode()).hexdigest()[:8]}"

    def owns(self, resource: Resource) -> bool:
        stated = owner_of(resource)
        return stated is not None and (stated.pod, stated.zone) == (self.pod, self.zone)


def part_prefix(pod: str) -> str:
    return f"podctl-{pod[:47]}-"  # A name has at most 63 characters.


def owner_of(resource: Resource) -> Owner | None:
    match = _DESCRIPTION.fullmatch(resource.description)
    return Owner(*match.groups()) if match else None
