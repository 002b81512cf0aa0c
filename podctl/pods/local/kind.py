"""`local` and `local:N`, which need no set-up."""

from podctl.pods.kind import PodKind
from podctl.pods.local.pod import LocalPod
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.settings import PodSettings, is_local_name, settings_path
from trainer.spec.errors import RequestError

DEFAULT_WORKERS = 2
MAX_WORKERS = 256


class _Local(PodKind):
    def recall(self, pod: PodRef) -> Pod | None:
        if not is_local_name(pod.name):
            return None
        count = pod.name.removeprefix("local:") if ":" in pod.name else str(DEFAULT_WORKERS)
        if not (count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_WORKERS):
            raise RequestError(
                f"'{pod.name}' is not a local pod.", hint=f"Write local:N, for N from 1 to {MAX_WORKERS}."
            )
        name = f"local:{int(count)}"
        return LocalPod(name, PodSettings.load(settings_path(name)) or PodSettings(kind="local"))


KIND = _Local()
