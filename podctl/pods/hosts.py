"""Pods from `pod add --hosts`: any machines that the user's own `ssh` can reach."""

import dataclasses

from podctl.pods.host_names import parse_host
from podctl.pods.kind import PodKind
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.settings import (
    SshSettings,
    check_pod_name,
    name_taken,
    pod_names,
    settings_path,
    stored_kind,
)
from podctl.pods.ssh_config import resolve_hosts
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
        first, *rest = resolve_hosts(hosts, self.settings, self.folder)
        return [dataclasses.replace(first, internal_address=self.settings.coordinator), *rest]

    def describe_workers(self) -> list[Worker]:
        return self.workers()


class _HostLists(PodKind):
    def recall(self, pod: PodRef) -> Pod | None:
        if stored_kind(pod.name) != "hosts":
            return None
        settings = HostListSettings.load(settings_path(pod.name))
        return HostListPod(pod.name, settings) if settings else None


KIND = _HostLists()


def add_host_list(name: str, settings: HostListSettings) -> Pod:
    if check_pod_name(name) in pod_names():
        raise name_taken(name)
    settings.check_files()
    pod = HostListPod(name, settings)
    pod.workers()  # Resolve the hosts, so that a bad ssh configuration is reported now.
    pod.save()
    return pod
