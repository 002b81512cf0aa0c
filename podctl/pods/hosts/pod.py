"""A pod made of any machines that the user's own `ssh` reaches."""

import dataclasses

from podctl.pods.pod import Pod
from podctl.pods.settings import SshSettings
from podctl.pods.ssh_config.host_names import parse_host
from podctl.pods.ssh_config.resolve import resolve_hosts
from podctl.pods.workers import Worker


class HostListSettings(SshSettings):
    kind: str = "hosts"
    hosts: list[str]
    coordinator: str | None = None

    def is_valid(self) -> bool:
        return bool(self.hosts)


class HostListPod(Pod):
    settings: HostListSettings

    @property
    def size(self) -> int:
        return len(self.settings.hosts)

    def workers(self) -> list[Worker]:
        hosts = [parse_host(host) for host in self.settings.hosts]
        first, *rest = resolve_hosts(hosts, self.settings, self.folder / "known_hosts", self.settings.jump)
        return [dataclasses.replace(first, internal_address=self.settings.coordinator), *rest]

    def describe_workers(self) -> list[Worker]:
        return self.workers()
