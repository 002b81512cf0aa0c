"""What is stored about a pod: its `pod.json`. Each kind adds settings of its own."""

from pathlib import Path
from typing import ClassVar

from podctl.home import NAME_PATTERN, check_name, home
from podctl.pods import KINDS
from podctl.stored import Stored
from trainer.spec.errors import RequestError, suggest


class PodSettings(Stored):
    VERSION = 4
    RELEASED: ClassVar[tuple[int, ...]] = (2,)
    FIX = "Restore it, or move it away and add the pod again."

    kind: str
    storage: str | None = None
    accelerator: str | None = None  # the type of one slice

    def is_valid(self) -> bool:
        return self.kind in KINDS


class SshSettings(PodSettings):
    """The settings of a pod whose hosts are reached through the user's ssh configuration."""

    identity: Path | None = None
    ssh_config: Path | None = None
    jump: str | None = None

    def check_files(self) -> None:
        for flag, path in (("--identity", self.identity), ("--ssh-config", self.ssh_config)):
            if path and not path.is_file():
                raise RequestError(f"{flag}: there is no file {path}.")


def pod_folder(name: str) -> Path:
    # A colon in a path would break PYTHONPATH on the workers.
    return home() / "pods" / name.replace(":", "+")


def settings_path(name: str) -> Path:
    return pod_folder(name) / "pod.json"


def pod_names() -> list[str]:
    return sorted(path.parent.name.replace("+", ":") for path in home().glob("pods/*/pod.json"))


def stored_kind(name: str) -> str | None:
    stored = PodSettings.load(settings_path(name)) if NAME_PATTERN.fullmatch(name) else None
    return stored.kind if stored else None


def is_local_name(name: str) -> bool:
    return name.partition(":")[0] == "local"


def check_pod_name(name: str) -> str:
    if is_local_name(name):
        raise RequestError(f"The name '{name}' is kept for local pods.", hint="Choose another.")
    return check_name(name, "pod")


def suggest_pod(name: str) -> str:
    return suggest(name, {"local", *pod_names()}, "pods")


def name_taken(name: str) -> RequestError:
    return RequestError(f"There is already a pod named '{name}'.", hint=f"`podctl pod rm {name}` forgets it.")
