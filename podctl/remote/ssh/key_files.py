"""What OpenSSH's key and certificate files hold. A public key is its bytes in the SSH wire format."""

import base64
import functools
import os
import threading
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm

CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"
_PRIVATE_MAGIC = b"openssh-key-v1\0"

_loading = threading.Lock()


def key_type(public_key: bytes) -> str:
    return paramiko.Message(public_key).get_binary().decode(errors="replace")


def rsa_bits(public_key: bytes) -> int | None:
    if not key_type(public_key).startswith("ssh-rsa"):
        return None
    numbers = paramiko.Message(_numbers(public_key))
    numbers.get_binary()  # the exponent
    return numbers.get_mpint().bit_length()


def is_certificate(public_key: bytes) -> bool:
    return key_type(public_key).endswith(CERTIFICATE_SUFFIX)


def certifies(certificate: bytes, key: bytes) -> bool:
    return is_certificate(certificate) and _numbers(certificate).startswith(_numbers(key))


def _numbers(public_key: bytes) -> bytes:
    """What follows its type, and in a certificate the nonce."""
    fields = paramiko.Message(public_key)
    for _ in range(1 + is_certificate(public_key)):
        fields.get_binary()
    return fields.get_remainder()


def public_key_in(path: Path) -> bytes | None:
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


def private_key_in(path: Path) -> paramiko.PKey | None:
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
