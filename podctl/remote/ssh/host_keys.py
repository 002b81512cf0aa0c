"""Pin a worker's host key at first contact, and refuse any other afterwards. Fabric alone accepts all."""

import contextlib
import shlex
from pathlib import Path

import paramiko

from podctl.home import DamagedFile, file_lock
from podctl.notices import notify
from podctl.pods.workers import PUBLISHED_KEYS, LoginStep, Worker
from trainer.spec.errors import WorkError


class HostKeyChanged(WorkError):
    pass


class PinnedKeyPolicy(paramiko.MissingHostKeyPolicy):
    """The check of every connection's host key. paramiko is given no known keys, so all count as missing."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.has_accepted = False

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        worker = self._worker
        line = f"{worker.host_key_alias} {key.get_name()} {key.get_base64()}"
        with (
            file_lock(worker.known_hosts),
            worker.known_hosts.open("r+", encoding="utf-8", errors="replace") as file,
        ):
            text = file.read()
            entries = text.splitlines()
            if text and not text.endswith("\n") and line not in entries:
                raise DamagedFile(worker.known_hosts, "Delete it, and the workers' keys are pinned anew.")
            alias = worker.host_key_alias
            pinned = [entry.strip() for entry in entries if alias in entry and entry.split()[0] == alias]
            if not pinned:
                self._check_users_files(key)
                file.write(line + "\n")
            elif line not in pinned:
                if f"{key.get_name()} {key.get_base64()}" not in worker.published_host_keys:
                    # Drop the cache of published keys, so that the next command asks Google Cloud again.
                    worker.known_hosts.with_name(PUBLISHED_KEYS).unlink(missing_ok=True)
                    raise self._changed(key, worker.known_hosts)
                notify(f"Worker {worker.index} has a new host key, which Google Cloud vouches for.")
                others = [entry for entry in entries if entry.strip() not in pinned]
                file.seek(0)
                file.write("\n".join([*others, line, ""]))
                file.truncate()
        self.has_accepted = True

    def _check_users_files(self, key: paramiko.PKey) -> None:
        for path in self._worker.users_known_hosts:
            known = paramiko.HostKeys()
            with contextlib.suppress(OSError, ValueError, paramiko.hostkeys.InvalidHostKey):
                known.load(str(path))  # It stops at a line such as @cert-authority, and keeps those before.
            entry = known.lookup(self._worker.host_key_alias)
            if entry and entry.get(key.get_name(), key) != key:
                raise self._changed(key, path)

    def _changed(self, key: paramiko.PKey, path: Path) -> HostKeyChanged:
        unpublished = ", which Google Cloud does not publish" if self._worker.published_host_keys else ""
        caveat = self._worker.login.caveat(LoginStep.HOST_KEY)
        return HostKeyChanged(
            f"its host key has changed, to {key.fingerprint}{unpublished}.{caveat}",
            hint="If the machine was really reinstalled, forget the old key: "
            + shlex.join(["ssh-keygen", "-f", str(path), "-R", self._worker.host_key_alias]),
        )
