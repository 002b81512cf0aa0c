"""Collect the facts that `podctl doctor` checks."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import site
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from ..coordination.coordinator import listen
from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.facts import HealthFacts, ListenResult
from ..system import disk, machine
from ..system.machine import ssh_endpoint
from . import tpu_holders

_PACKAGES = ("jax", "jaxlib", "libtpu", "libtpu-nightly", "torch", "torch-xla")
_REACH_SECONDS = 4


@implements(calls.examine)
def examine(address: str | None, token: str) -> HealthFacts:
    root = machine.system_root()
    folders = [folder for folder in (disk.root(), disk.cache(), root / "tmp") if folder.exists()]
    free, fullest = min((shutil.disk_usage(folder).free, str(folder)) for folder in folders)
    faults = disk.home_fault(), disk.unwritable_cache(), disk.noexec_cache()
    logs = root / "tmp/tpu_logs"
    return {
        "free_bytes": free,
        "fullest": fullest,
        "unusable": [(fault.message, str(fault.hint)) for fault in faults if fault],
        "tpu_family": machine.find_local_tpus()[0],
        "versions": _versions(),
        **tpu_holders.examine_tpu(),
        "blocked_logs": str(logs) if logs.exists() and not os.access(logs, os.W_OK) else None,
        "hugepages": machine.read_setting(root / "sys/kernel/mm/transparent_hugepage/enabled"),
        "endpoint": _answer_at(address or ssh_endpoint()[0], token),
    }


@implements(calls.spare_endpoint)
def spare_endpoint(address: str | None) -> tuple[str, int]:
    with listen(address or ssh_endpoint()[0]) as listener:
        return listener.getsockname()[:2]


@implements(calls.clock)
def clock() -> float:
    return time.time()


@implements(calls.reach)
def reach(targets: list[tuple[str, int, str]]) -> list[str | None]:

    def fault(target: tuple[str, int, str]) -> str | None:
        host, port, token = target
        try:
            with socket.create_connection((host, port), _REACH_SECONDS) as link:
                return None if link.recv(len(token)) == token.encode() else "another machine answers there"
        except OSError as error:
            return error.strerror or "no answer"

    with ThreadPoolExecutor(len(targets) or 1) as pool:
        return list(pool.map(fault, targets))


def _answer_at(host: str, token: str) -> ListenResult:
    try:
        listener = listen(host)
    except OSError as error:
        return {"host": host, "port": None, "error": error.strerror or str(error)}

    def answer() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as link:
                link.sendall(token.encode())

    threading.Thread(target=answer, daemon=True).start()
    return {"host": listener.getsockname()[0], "port": listener.getsockname()[1], "error": None}


def _versions() -> dict[str, str]:
    name = re.search(
        r'^PRETTY_NAME="?([^"\n]*)', machine.read_setting(machine.system_root() / "etc/os-release"), re.M
    )
    versions = {"system": name[1] if name else "unknown", "kernel": platform.release()}
    versions["python3"] = platform.python_version()
    # The agent starts with no site folders on its path.
    folders = [site.getusersitepackages(), *site.getsitepackages()]
    for package in _PACKAGES:
        if distribution := next(iter(metadata.distributions(name=package, path=folders)), None):
            versions[package] = distribution.version
    return versions
