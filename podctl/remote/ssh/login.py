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
    """A key or a certificate, with the methods that paramiko calls on a key."""

    public_key: bytes
    signer: paramiko.PKey | Path  # the private key, or the socket of an SSH agent that has it
    held_key: bytes  # the public key as that SSH agent lists it
    is_named: bool  # whether the configuration names it, or only an SSH agent offers it
    algorithm: str = ""  # the algorithm of its latest signature
    signing_failed: bool = False

    def get_name(self) -> str:
        return _key_type(self.public_key)

    def asbytes(self) -> bytes:
        return self.public_key

    def sign_ssh_data(self, data: bytes, algorithm: str) -> bytes:
        self.algorithm = algorithm
        if not isinstance(self.signer, Path):
            return self.signer.sign_ssh_data(data, algorithm).asbytes()
        try:
            return ssh_agent.sign(
                self.signer, self.held_key, data, algorithm.removesuffix(CERTIFICATE_SUFFIX)
            )
        except SshAgentFailed:
            self.signing_failed = True
            return b""  # An exception would end the connection before the other keys are tried.


class Login:
    """A paramiko authentication strategy. Named keys go first, since a server allows only a few tries."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._options = worker, worker.login
        self._private = {path: key for path in worker.identity_files if (key := _private_key_in(path))}
        self._named = {path: pub for path in worker.identity_files if (pub := self._public_key_for(path))}
        self._security_keys = [path for path, key in self._named.items() if _key_type(key).startswith("sk-")]
        defaults = (Path(f"{str(path).removesuffix('.pub')}-cert.pub") for path in worker.identity_files)
        keys = [*map(_public_key_in, self._options.certificate_files or defaults), *self._named.values()]
        self._certificates = [key for key in keys if key and _is_certificate(key)]
        self._remarks: list[str] = []
        self._offered: set[bytes] = set()
        self._other_methods: set[str] = set()
        self.has_waited_for_user = False  # Using an SSH agent sets this, since it may prompt.
        self.accepted: list[Identity] = []  # A server may require more than one key.

    def authenticate(self, transport: paramiko.Transport) -> None:
        for identity in filter(self._may_offer, self._identities()):
            self._offered.add(identity.public_key)
            if isinstance(identity.signer, Path):
                transport.auth_timeout = ssh_agent.SECONDS_TO_APPROVE
            try:
                remaining_methods = transport.auth_publickey(self._worker.user, identity)  # type: ignore[arg-type]
                self._other_methods |= set(remaining_methods)
                self.accepted.append(identity)
            except paramiko.BadAuthenticationType as refusal:
                self._other_methods |= set(refusal.allowed_types)
                break
            except paramiko.AuthenticationException:
                if identity.signing_failed:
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
            verb = "accepted a key, and then asked for" if self.accepted else "also offers"
            remarks.append(f"The server {verb} {' or '.join(others)}, but podctl logs in by keys alone.")
        text = " ".join([f"the login failed (tried {', and '.join(sources)}).", *remarks])
        return text + options.caveat(LoginStep.AUTHENTICATION)

    def _ask_for_other_methods(self, transport: paramiko.Transport) -> None:
        with contextlib.suppress(paramiko.SSHException):
            try:
                transport.auth_none(self._worker.user)
            except paramiko.BadAuthenticationType as refusal:
                self._other_methods |= set(refusal.allowed_types)

    def _public_key_for(self, path: Path) -> bytes | None:
        if path in self._private:
            return self._private[path].asbytes()
        return _public_key_in(path) or _public_key_in(Path(f"{path}.pub"))

    def _identities(self) -> Iterator[Identity]:
        """Yield identities lazily and hardware last, so a PIN or a touch is needed only if others fail."""
        options = self._options
        for private in self._private.values():
            yield from self._with_certificates(private.asbytes(), private)
        if options.ssh_agent:
            with self._noting_failure(f"The SSH agent at {options.ssh_agent}"):
                yield from self._identities_in(options.ssh_agent)
        for path in self._security_keys:
            if self._named[path] not in self._offered:
                with self._noting_failure(f"The security key {path}"):
                    provider = ("-S", options.security_key_provider, str(path))
                    yield from self._identities_in(ssh_agent.start_with_key(*provider, may_ask=False))
        if options.pkcs11_provider:
            with self._noting_failure(f"PKCS11Provider {options.pkcs11_provider}"):
                card = ("-s", options.pkcs11_provider)
                yield from self._identities_in(ssh_agent.start_with_key(*card, may_ask=True))

    @contextlib.contextmanager
    def _noting_failure(self, source: str) -> Iterator[None]:
        self.has_waited_for_user = True
        try:
            yield
        except SshAgentFailed as failure:
            self._remarks.append(f"{source} could not be used ({failure}).")

    def _identities_in(self, agent_socket: Path) -> list[Identity]:
        keys = ssh_agent.list_keys(agent_socket)
        held = [identity for key in keys for identity in self._with_certificates(key, agent_socket)]
        allowed = (identity for identity in held if identity.is_named or not self._options.identities_only)
        return sorted(allowed, key=lambda identity: not identity.is_named)

    def _with_certificates(self, key: bytes, signer: paramiko.PKey | Path) -> Iterator[Identity]:
        """Yield the key's certificates and then the plain key, which may still work if they have expired."""
        plain = Identity(key, signer, key, key in (*self._named.values(), *self._certificates))
        for certificate in self._certificates:
            if _key_material(certificate).startswith(_key_material(key)):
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
    numbers = paramiko.Message(_key_material(public_key))
    numbers.get_binary()  # the exponent
    return numbers.get_mpint().bit_length()


def _is_certificate(public_key: bytes) -> bool:
    return _key_type(public_key).endswith(CERTIFICATE_SUFFIX)


def _key_material(public_key: bytes) -> bytes:
    """Return what follows the key's type and, in a certificate, its nonce."""
    fields = paramiko.Message(public_key)
    fields.get_binary()
    if _is_certificate(public_key):
        fields.get_binary()
    return fields.get_remainder()


def _public_key_in(path: Path) -> bytes | None:
    """Read a `.pub` file, or the public part of an OpenSSH private key, which is never encrypted."""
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
    """Return the private key, or None if the file has a passphrase or holds no private key."""
    try:
        changed_at = os.stat(path).st_mtime_ns
    except OSError:
        return None
    with _loading:
        return _load(path, changed_at)


@functools.cache
def _load(path: Path, changed_at: int) -> paramiko.PKey | None:
    """Load a key once for all workers, because checking an RSA key takes longer than a handshake."""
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
