"""Read key files, choose which keys a connection offers and in what order, and explain a failed login.

A public key is handled as its bytes in the SSH wire format.
"""

import base64
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm

from podctl.pods.workers import LoginStep, Worker
from podctl.remote.ssh import ssh_agent
from podctl.remote.ssh.ssh_agent import SshAgentFailed

_RSA_ALGORITHMS = ("rsa-sha2-512", "rsa-sha2-256")
_OPTIONS_BY_METHOD = {
    "password": "PasswordAuthentication",
    "keyboard-interactive": "KbdInteractiveAuthentication",
    "gssapi-with-mic": "GSSAPIAuthentication",
    "hostbased": "HostbasedAuthentication",
}
CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"
_PRIVATE_MAGIC = b"openssh-key-v1\0"
_loading = threading.Lock()


@dataclass
class Identity:
    """A key or a certificate, with the methods that paramiko asks of one."""

    public_key: bytes
    signer: paramiko.PKey | Path  # the private key, or the socket of an SSH agent that has it
    held_as: bytes  # how that SSH agent lists it
    is_named: bool  # by the configuration, and not merely found in an SSH agent
    algorithm: str = ""  # with which it has signed
    was_withheld: bool = False

    def get_name(self) -> str:
        return _key_type(self.public_key)

    def asbytes(self) -> bytes:
        return self.public_key

    def sign_ssh_data(self, data: bytes, algorithm: str) -> bytes:
        self.algorithm = algorithm
        if not isinstance(self.signer, Path):
            return self.signer.sign_ssh_data(data, algorithm).asbytes()
        try:
            return ssh_agent.sign(self.signer, self.held_as, data, algorithm.removesuffix(CERTIFICATE_SUFFIX))
        except SshAgentFailed:
            self.was_withheld = True
            return b""  # An exception here would end the connection, and with it the other keys' turn.


class Login:
    """A paramiko authentication strategy. Named keys go first, since a server allows only a few tries."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._options = worker, worker.login
        self._private = {path: key for path in worker.identity_files if (key := _private_key_in(path))}
        self._named = {path: half for path in worker.identity_files if (half := self._public_key_of(path))}
        self._security_keys = [
            path for path, half in self._named.items() if _key_type(half).startswith("sk-")
        ]
        beside = (Path(f"{str(path).removesuffix('.pub')}-cert.pub") for path in worker.identity_files)
        found = [*map(_public_key_in, self._options.certificate_files or beside), *self._named.values()]
        self._certificates = [each for each in found if each and _is_certificate(each)]
        self._remarks: list[str] = []
        self._offered: set[bytes] = set()
        self._other_methods: set[str] = set()
        self.has_waited_for_user = False  # or may have
        self.accepted: list[Identity] = []  # A server may want more than one.

    def authenticate(self, transport: paramiko.Transport) -> None:
        for identity in filter(self._may_offer, self._identities()):
            self._offered.add(identity.public_key)
            if isinstance(identity.signer, Path):
                transport.auth_timeout = ssh_agent.SECONDS_TO_APPROVE
            try:
                further = transport.auth_publickey(self._worker.user, identity)  # type: ignore[arg-type]
                self._other_methods |= set(further)
                self.accepted.append(identity)
            except paramiko.BadAuthenticationType as refusal:
                self._other_methods |= set(refusal.allowed_types)
                break
            except paramiko.AuthenticationException:
                if identity.was_withheld:
                    self._remarks.append(
                        f"With one key ({identity.get_name()}), the SSH agent would not sign."
                    )
            if transport.is_authenticated():
                return
        self._ask_for_other_methods(transport)
        if not transport.is_authenticated():
            raise paramiko.AuthenticationException

    def explain_failure(self) -> str:
        options = self._options
        sources = [
            ", ".join(map(str, self._worker.identity_files + options.certificate_files)) or "no key file"
        ]
        if options.ssh_agent:
            only = "those keys in " if options.identities_only else ""
            sources.append(f"{only}the SSH agent at {options.ssh_agent}")
        if options.pkcs11_provider:
            sources.append(options.pkcs11_provider)
        remarks = [
            *dict.fromkeys(self._remarks),
            *(
                f"{path} has a passphrase or no private half, and no SSH agent offered it."
                for path in self._worker.identity_files
                if path not in (*self._private, *self._security_keys)
                and self._named.get(path) not in self._offered
            ),
        ]
        if others := [
            option for method, option in _OPTIONS_BY_METHOD.items() if method in self._other_methods
        ]:
            wish = "accepted a key, and then asked for" if self.accepted else "also offers"
            remarks.append(f"The server {wish} {' or '.join(others)}, but podctl logs in by keys alone.")
        text = " ".join([f"the login failed (tried {', and '.join(sources)}).", *remarks])
        return text + options.caveat(LoginStep.AUTHENTICATION)

    def _ask_for_other_methods(self, transport: paramiko.Transport) -> None:
        with contextlib.suppress(paramiko.SSHException):
            try:
                transport.auth_none(self._worker.user)
            except paramiko.BadAuthenticationType as refusal:
                self._other_methods |= set(refusal.allowed_types)

    def _public_key_of(self, path: Path) -> bytes | None:
        if path in self._private:
            return self._private[path].asbytes()
        return _public_key_in(path) or _public_key_in(Path(f"{path}.pub"))

    def _identities(self) -> Iterator[Identity]:
        """Lazily, and hardware last, so that nobody is asked for a PIN or a touch without need."""
        options = self._options
        for private in self._private.values():
            yield from self._forms_of(private.asbytes(), private)
        if options.ssh_agent:
            with self._noting_failure(f"The SSH agent at {options.ssh_agent}"):
                yield from self._held_by(options.ssh_agent)
        for path in self._security_keys:
            if self._named[path] not in self._offered:
                with self._noting_failure(f"The security key {path}"):
                    provider = ("-S", options.security_key_provider, str(path))
                    yield from self._held_by(ssh_agent.holding(*provider, may_ask=False))
        if options.pkcs11_provider:
            with self._noting_failure(f"PKCS11Provider {options.pkcs11_provider}"):
                yield from self._held_by(ssh_agent.holding("-s", options.pkcs11_provider, may_ask=True))

    @contextlib.contextmanager
    def _noting_failure(self, source: str) -> Iterator[None]:
        self.has_waited_for_user = True
        try:
            yield
        except SshAgentFailed as failure:
            self._remarks.append(f"{source} could not be used ({failure}).")

    def _held_by(self, agent: Path) -> list[Identity]:
        held = [form for key in ssh_agent.list_keys(agent) for form in self._forms_of(key, agent)]
        wanted = (each for each in held if each.is_named or not self._options.identities_only)
        return sorted(wanted, key=lambda each: not each.is_named)

    def _forms_of(self, key: bytes, signer: paramiko.PKey | Path) -> Iterator[Identity]:
        """Its certificates, and then the key itself, which may still do when they have expired."""
        plain = Identity(key, signer, key, key in (*self._named.values(), *self._certificates))
        for certificate in self._certificates:
            if _certifies(certificate, key):
                yield dataclasses.replace(plain, public_key=certificate, is_named=True)
        yield plain

    def _may_offer(self, identity: Identity) -> bool:
        name, bits, options = identity.get_name(), _rsa_bits(identity.public_key), self._options
        algorithms = {name, *(name.replace("ssh-rsa", algorithm) for algorithm in _RSA_ALGORITHMS)}
        if options.accepted_algorithms and algorithms.isdisjoint(options.accepted_algorithms):
            self._remarks.append(f"PubkeyAcceptedAlgorithms rules out a key ({name}).")
        elif bits and bits < options.min_rsa_bits:
            self._remarks.append(f"RequiredRSASize rules out a key of {bits} bits.")
        else:
            return identity.public_key not in self._offered
        return False


def _key_type(public_key: bytes) -> str:
    return paramiko.Message(public_key).get_binary().decode(errors="replace")


def _rsa_bits(public_key: bytes) -> int | None:
    if not _key_type(public_key).startswith("ssh-rsa"):
        return None
    numbers = paramiko.Message(_numbers(public_key))
    numbers.get_binary()  # the exponent
    return numbers.get_mpint().bit_length()


def _is_certificate(public_key: bytes) -> bool:
    return _key_type(public_key).endswith(CERTIFICATE_SUFFIX)


def _certifies(certificate: bytes, key: bytes) -> bool:
    return _is_certificate(certificate) and _numbers(certificate).startswith(_numbers(key))


def _numbers(public_key: bytes) -> bytes:
    """What follows its type, and in a certificate the nonce."""
    fields = paramiko.Message(public_key)
    for _ in range(1 + _is_certificate(public_key)):
        fields.get_binary()
    return fields.get_remainder()


def _public_key_in(path: Path) -> bytes | None:
    """Of a `.pub` file, or of a private key in OpenSSH's format, where no passphrase covers it."""
    try:
        lines = path.read_bytes().strip().splitlines()
        if not lines[0].startswith(b"-----BEGIN"):
            return base64.b64decode(lines[0].split()[1], validate=True)
        content = base64.b64decode(b"".join(lines[1:-1]))
    except (OSError, ValueError, IndexError):
        return None
    if not content.startswith(_PRIVATE_MAGIC):
        return None
    fields = paramiko.Message(content.removeprefix(_PRIVATE_MAGIC))
    for _ in ("cipher", "key derivation", "its options"):
        fields.get_binary()
    fields.get_int()
    return fields.get_binary()


def _private_key_in(path: Path) -> paramiko.PKey | None:
    """None if it has a passphrase, or is no private key."""
    try:
        changed_at = os.stat(path).st_mtime_ns
    except OSError:
        return None
    with _loading:
        return _load(path, changed_at)


@functools.cache
def _load(path: Path, changed_at: int) -> paramiko.PKey | None:
    """Once for all workers: checking an RSA key takes longer than a handshake."""
    try:
        return paramiko.PKey.from_path(path)
    except (
        OSError,
        ValueError,
        TypeError,
        UnsupportedAlgorithm,
        paramiko.SSHException,
        paramiko.pkey.UnknownKeyType,
    ):
        return None
