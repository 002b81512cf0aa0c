"""Host lists, which `pod add --hosts` makes."""

from podctl.pods.hosts.pod import HostListPod, HostListSettings
from podctl.pods.kind import PodKind
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.settings import check_pod_name, name_taken, pod_names, settings_path, stored_kind


class _HostLists(PodKind):
    def recall(self, pod: PodRef) -> Pod | None:
        settings = (
            HostListSettings.load(settings_path(pod.name)) if stored_kind(pod.name) == "hosts" else None
        )
        return HostListPod(pod.name, settings) if settings else None


KIND = _HostLists()


def add_host_list(name: str, settings: HostListSettings) -> Pod:
    if check_pod_name(name) in pod_names():
        raise name_taken(name)
    settings.check_files()
    pod = HostListPod(name, settings)
    pod.workers()  # Whatever ssh objects to, it should do so now.
    pod.save()
    return pod
