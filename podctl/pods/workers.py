"""How one worker is reached. The keeper imports this, so it must not import pydantic."""

import enum
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

PUBLISHED_KEYS = "published-keys.json"  # A cache of `published_host_keys`, beside `known_hosts`.


class WorkerSummary(TypedDict):
    worker: int
    """The worker's number, from 0."""
    slice: int
    """The number of its slice, from 0."""
    address: str
    """The address that podctl connects to."""
    internal_address: str | None
    """Its address for the other workers. Null means the one at which it receives SSH connections."""
    port: int
    """The SSH port."""
    user: str
    """The SSH user."""
    identity_files: list[str]
    """The private keys to try. If there are none, podctl uses your SSH agent."""
    proxy_command: str | None
    """The SSH `ProxyCommand`, as for a jump host or IAP. Null for a direct connection."""


class LoginStep(enum.Enum):
    CONNECTING = enum.auto()
    HOST_KEY = enum.auto()
    AUTHENTICATION = enum.auto()


@dataclass(frozen=True)
class LoginOptions:
    """The options of ssh_config that podctl follows to log in, and those that it only names."""

    ssh_agent: Path | None = None  # its socket
    forwarded_ssh_agent: Path | None = None
    identities_only: bool = False
    certificate_files: tuple[Path, ...] = ()
    pkcs11_provider: str | None = None
    security_key_provider: str = "internal"
    accepted_algorithms: tuple[str, ...] | None = None
    min_rsa_bits: int = 0
    not_followed: tuple[tuple[LoginStep, str], ...] = ()

    def caveat(self, step: LoginStep) -> str:
        """To end the message of a failure at this step."""
        options = ", ".join(f"`{option}`" for when, option in self.not_followed if when == step)
        return options and f" podctl does not follow {options} of your ssh configuration."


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


def fingerprint(*facts: object) -> str:
    """Return a short hash of facts about a connection, by which a later command sees that they changed."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
