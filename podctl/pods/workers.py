"""How one worker is reached."""

from dataclasses import dataclass, field
from pathlib import Path

from podctl.pods.login_options import LoginOptions
from podctl.pods.summary import WorkerSummary

PUBLISHED_KEYS = "published-keys.json"  # A cache of `published_host_keys`, beside `known_hosts`.


@dataclass(frozen=True)
class Gateway:
    """One connection to a jump host for all workers, since an sshd drops a crowd of new ones."""

    command: tuple[str, ...]  # opens it, and returns
    socket: Path  # where the workers' proxy commands look for it
    settings: str  # as in `Worker.proxy_settings`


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
    published_host_keys: tuple[str, ...] = ()  # as `TYPE BASE64`. One of these may replace a pinned key.
    login: LoginOptions = field(default_factory=LoginOptions)
    proxy_command: str | None = None
    internal_address: str | None = None  # None: wherever its SSH server takes connections
    python: str = "python3"
    slice: int = 0
    is_local: bool = False
    gateway: Gateway | None = None
    proxy_settings: str = ""  # a digest of what else decides where the proxy goes, and as whom
    proxy_seconds: float = 0  # how long the proxy command itself may take to start
    booting_until: float = 0  # until this time, a failure to connect may pass
    key_pending_until: float = 0  # and until this one, a failure to log in

    @property
    def endpoint(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{self.user}@{host}:{self.port}"

    def summary(self) -> WorkerSummary:
        return {
            "worker": self.index,
            "slice": self.slice,
            "address": self.address,
            "internal_address": self.internal_address,
            "port": self.port,
            "user": self.user,
            "identity_files": list(map(str, self.identity_files)),
            "proxy_command": self.proxy_command,
        }
