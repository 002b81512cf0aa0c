"""The pods that this control node knows, by name."""

import os
from pathlib import Path

from podctl.home import NAME_PATTERN, check_name, home, write_private
from podctl.pods.host_list import HostListPod
from podctl.pods.local import DEFAULT_WORKERS, MAX_WORKERS, LocalPod
from podctl.pods.pod import Pod, PodSettings
from trainer.spec.errors import RequestError, suggest


def _folder(name: str) -> Path:
    # A colon in a path would break PYTHONPATH on the workers.
    return home() / "pods" / name.replace(":", "+")


def _is_local(name: str) -> bool:
    return name.partition(":")[0] == "local"


def _names() -> list[str]:
    return sorted(path.parent.name.replace("+", ":") for path in home().glob("pods/*/pod.json"))


def find_pod(name: str) -> Pod:
    if _is_local(name):
        count = name.removeprefix("local:") if ":" in name else str(DEFAULT_WORKERS)
        if not (count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_WORKERS):
            raise RequestError(
                f"'{name}' is not a local pod.", hint=f"Write local:N, for N from 1 to {MAX_WORKERS}."
            )
        name = f"local:{int(count)}"
        settings = PodSettings.load(_folder(name) / "pod.json") or PodSettings(kind="local")
        return LocalPod(name, _folder(name), settings)
    stored = PodSettings.load(_folder(name) / "pod.json") if NAME_PATTERN.fullmatch(name) else None
    if stored is None:
        hint = f"{suggest(name, {'local', *_names()}, 'pods')} Add one with `podctl pod add NAME --hosts …`."
        raise RequestError(f"There is no pod named '{name}'.", hint=hint)
    return HostListPod(name, _folder(name), stored)


def all_pods() -> list[Pod]:
    return [find_pod(name) for name in _names()]


def add_pod(name: str, settings: PodSettings) -> Pod:
    if _is_local(name):
        raise RequestError(f"The name '{name}' is kept for local pods.", hint="Choose another.")
    if check_name(name, "pod") in _names():
        raise RequestError(
            f"There is already a pod named '{name}'.", hint=f"`podctl pod rm {name}` forgets it."
        )
    for flag, path in (("--identity", settings.identity), ("--ssh-config", settings.ssh_config)):
        if path and not path.is_file():
            raise RequestError(f"{flag}: there is no file {path}.")
    pod = HostListPod(name, _folder(name), settings)
    pod.workers()  # Whatever ssh objects to, it should do so now.
    pod.save()
    return pod


def default_pod() -> tuple[str, str]:
    """The name to use when none is given, and where it comes from."""
    if name := os.environ.get("PODCTL_POD"):
        return name, "from $PODCTL_POD"
    try:
        return (home() / "last-pod").read_text(encoding="utf-8"), "the last one used"
    except FileNotFoundError:
        raise RequestError(
            "No pod was named.", hint="Pass --pod NAME, or --pod local for this machine."
        ) from None


def remember_as_last(pod: Pod) -> None:
    write_private(home() / "last-pod", pod.name.encode())
