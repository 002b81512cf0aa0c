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
    """The ssh_config options that podctl logs in with, and those that it ignores but names in errors."""

    ssh_agent: Path | None = None  # the path of its socket
    forwarded_ssh_agent: Path | None = None
    identities_only: bool = False
    certificate_files: tuple[Path, ...] = ()
    pkcs11_provider: str | None = None
    security_key_provider: str = "internal"
    accepted_algorithms: tuple[str, ...] | None = None
    min_rsa_bits: int = 0
    ignored: tuple[tuple[LoginStep, str], ...] = ()

    def caveat(self, step: LoginStep) -> str:
        """Return a sentence on the ignored options of this step, to append to its error message."""
        options = ", ".join(f"`{option}`" for when, option in self.ignored if when == step)
        return f" podctl does not follow {options} of your ssh configuration." if options else ""


@dataclass(frozen=True)
class Gateway:
    """One connection to a jump host that all workers share, because sshd drops bursts of new connections."""

    command: tuple[str, ...]  # opens the connection in the background
    socket: Path  # the control socket that the workers' proxy commands use
    settings: str  # a digest, like `Worker.proxy_settings`


@dataclass(frozen=True)
class Worker:
    index: int
    address: str
    port: int
    user: str
    identity_files: tuple[Path, ...]
    known_hosts: Path  # where podctl pins the host key, in OpenSSH's format
    host_key_alias: str  # the name under which the key is pinned
    users_known_hosts: tuple[Path, ...] = ()  # checked only on the first connection
    published_host_keys: tuple[str, ...] = ()  # as `TYPE BASE64`. One of these may replace a pinned key.
    login: LoginOptions = field(default_factory=LoginOptions)
    proxy_command: str | None = None
    internal_address: str | None = None  # None: the address at which it receives SSH connections
    python: str = "python3"
    slice: int = 0
    is_local: bool = False
    gateway: Gateway | None = None
    proxy_settings: str = ""  # a digest of the other settings that decide the proxy's route and login
    proxy_seconds: float = 0  # how long the proxy command itself may take to start
    booting_until: float = 0  # Until this Unix time, failed connections are retried.
    key_pending_until: float = 0  # Until this Unix time, failed logins are retried.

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
    """Return a short hash of facts about a connection, so that a later command can detect a change."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
