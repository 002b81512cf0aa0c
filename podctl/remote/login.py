"""Which keys a connection offers, and in what order."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm

from podctl.pods.pod import Worker

_loading = threading.Lock()


class Login:
    """A paramiko authentication strategy. Named keys go first, since a server allows only a few tries."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.used_named_key = False

    def authenticate(self, transport: paramiko.Transport) -> None:
        with contextlib.closing(self._keys()) as keys:  # type: ignore[type-var]
            for key, self.used_named_key in keys:
                with contextlib.suppress(paramiko.AuthenticationException):
                    transport.auth_publickey(self._worker.user, key)
                if transport.is_authenticated():
                    return
        raise paramiko.AuthenticationException

    def _keys(self) -> Iterator[tuple[paramiko.PKey, bool]]:
        locked = set()
        for path in self._worker.identity_files:
            with _loading:
                key = _load(path, _changed_at(path))
            if key:
                yield key, True
            else:
                locked.add(_public_half(path))
        if self._worker.use_agent:
            with contextlib.closing(paramiko.Agent()) as agent:
                for key in sorted(agent.get_keys(), key=lambda key: key.get_base64() not in locked):
                    yield key, key.get_base64() in locked


@functools.cache
def _load(path: Path, changed_at: int) -> paramiko.PKey | None:
    """Once for all workers: checking an RSA key takes longer than a handshake. None if it is locked."""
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


def _changed_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _public_half(path: Path) -> str | None:
    try:
        return Path(f"{path}.pub").read_text(encoding="utf-8").split()[1]
    except (OSError, ValueError, IndexError):
        return None
