"""The options of ssh_config that bear on logging in: those that podctl follows, and those that it names."""

import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


class Stage(enum.Enum):
    CONNECTING = enum.auto()
    HOST_KEY = enum.auto()
    AUTHENTICATION = enum.auto()


# What `ssh -G` prints for an option that is off or left alone.
_OFF = ("no", "false", "none")
_NOT_FOLLOWED = {
    "AddressFamily": (Stage.CONNECTING, ("any",)),
    "BindAddress": (Stage.CONNECTING, ()),
    "BindInterface": (Stage.CONNECTING, ()),
    "ConnectionAttempts": (Stage.CONNECTING, ("1",)),
    "ConnectTimeout": (Stage.CONNECTING, _OFF),
    "ProxyUseFdpass": (Stage.CONNECTING, _OFF),
    "KnownHostsCommand": (Stage.HOST_KEY, _OFF),
    "NoHostAuthenticationForLocalhost": (Stage.HOST_KEY, _OFF),
    "StrictHostKeyChecking": (Stage.HOST_KEY, ("ask", "true", "yes", "accept-new")),
    "VerifyHostKeyDNS": (Stage.HOST_KEY, _OFF),
    "AddKeysToAgent": (Stage.AUTHENTICATION, _OFF),
    "ControlPath": (Stage.AUTHENTICATION, _OFF),
    "GSSAPIAuthentication": (Stage.AUTHENTICATION, _OFF),
    "GSSAPIKeyExchange": (Stage.AUTHENTICATION, _OFF),
    "HostbasedAuthentication": (Stage.AUTHENTICATION, _OFF),
    "KbdInteractiveDevices": (Stage.AUTHENTICATION, ()),
    "PreferredAuthentications": (Stage.AUTHENTICATION, ("publickey",)),
    "PubkeyAuthentication": (Stage.AUTHENTICATION, ("true", "yes", "unbound")),
    "UseKeychain": (Stage.AUTHENTICATION, _OFF),
}
LOGIN_OPTIONS = (
    *("identityfile", "identitiesonly", "certificatefile", "identityagent", "forwardagent"),
    *("pkcs11provider", "securitykeyprovider", "requiredrsasize"),
    *("pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes"),  # its name before OpenSSH 8.5
    *map(str.lower, _NOT_FOLLOWED),
)


@dataclass(frozen=True)
class LoginOptions:
    agent: Path | None = None  # its socket
    forwarded_agent: Path | None = None
    identities_only: bool = False
    certificate_files: tuple[Path, ...] = ()
    pkcs11_provider: str | None = None
    security_key_provider: str = "internal"
    accepted_algorithms: tuple[str, ...] | None = None
    min_rsa_bits: int = 0
    not_followed: tuple[tuple[Stage, str], ...] = ()

    def caveat(self, stage: Stage) -> str:
        """To end the message of a failure at this stage."""
        options = ", ".join(f"`{option}`" for when, option in self.not_followed if when == stage)
        return options and f" podctl does not follow {options} of your ssh configuration."


def read_login_options(answer: Mapping[str, Sequence[str]]) -> LoginOptions:
    options = {key: values[0] for key, values in answer.items()}
    named = options.get("identityagent", "SSH_AUTH_SOCK")
    agent = _socket("$SSH_AUTH_SOCK" if named == "SSH_AUTH_SOCK" else named, "none")
    forwarded = options.get("forwardagent", "no")
    algorithms = options.get("pubkeyacceptedalgorithms") or options.get("pubkeyacceptedkeytypes")
    provider = options.get("pkcs11provider", "none")
    return LoginOptions(
        agent=agent,
        # ssh forwards none at all if it has no agent of its own.
        forwarded_agent=agent if forwarded == "yes" else agent and _socket(forwarded, "no"),
        identities_only=options.get("identitiesonly") == "yes",
        certificate_files=existing(answer.get("certificatefile", [])),
        pkcs11_provider=None if provider == "none" else provider,
        security_key_provider=_value_of(options.get("securitykeyprovider", "")) or "internal",
        accepted_algorithms=tuple(algorithms.split(",")) if algorithms else None,
        min_rsa_bits=int(options.get("requiredrsasize", 0)),
        not_followed=tuple(
            (stage, f"{name} {value}")
            for name, (stage, inert) in _NOT_FOLLOWED.items()
            if (value := options.get(name.lower())) and value not in inert
        ),
    )


def existing(paths: Iterable[str], or_with_suffix: str = "") -> tuple[Path, ...]:
    return tuple(
        Path(path).absolute()
        for path in map(os.path.expanduser, paths)
        if os.path.isfile(path) or os.path.isfile(path + or_with_suffix)
    )


def _value_of(option: str) -> str:
    """`$NAME` stands for a variable."""
    return os.environ.get(option[1:], "") if option.startswith("$") else option


def _socket(option: str, off: str) -> Path | None:
    path = "" if option == off else _value_of(option)
    return Path(os.path.expanduser(path)).absolute() if path else None
