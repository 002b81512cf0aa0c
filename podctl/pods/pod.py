"""What every kind of pod offers."""

import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from podctl.home import Stored


@dataclass(frozen=True)
class Worker:
    index: int
    address: str
    port: int
    user: str
    identity_files: tuple[Path, ...]
    known_hosts: Path  # where podctl pins the host key, in OpenSSH's format
    host_key_alias: str  # under which name
    users_known_hosts: tuple[Path, ...] = ()  # consulted at first contact
    use_agent: bool = True
    proxy_command: str | None = None
    internal_address: str | None = None  # None: wherever its SSH server takes connections
    python: str = "python3"

    @property
    def endpoint(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{self.user}@{host}:{self.port}"


class PodSettings(Stored):
    kind: Literal["local", "hosts"]
    storage: str | None = None
    accelerator: str | None = None
    hosts: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    identity: Path | None = None
    ssh_config: Path | None = None
    coordinator: str | None = None


class Pod(abc.ABC):
    is_local = False

    def __init__(self, name: str, folder: Path, settings: PodSettings) -> None:
        self.name, self.folder, self.settings = name, folder, settings

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def workers(self) -> list[Worker]:
        """The workers as they can be reached now. A pod that starts on demand starts here."""

    @abc.abstractmethod
    def describe_workers(self) -> list[Worker]:
        """Like `workers`, but starts nothing, and so may be empty."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Forget the pod."""

    def release(self) -> None:  # noqa: B027 (most pods start nothing)
        """Undo whatever `workers` started, once nobody is using it."""

    def save(self) -> None:
        self.settings.save(self.folder / "pod.json")
