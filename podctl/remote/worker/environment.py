"""Build the trainer's environment from the lock, once for each name."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, Callable, Mapping

from . import disk
from .errors import Refusal
from .uv_binary import INDEX_HINT, ensure_uv, without_credentials

Report = Callable[[str], None]

_PYTHON_HINT = (
    "Install that Python on the worker, or set UV_PYTHON_INSTALL_MIRROR to a mirror of "
    "python-build-standalone that the worker can reach."
)
_NETWORK_FAULT = re.compile(r"failed to (fetch|download)|error sending request|dns error|timed out", re.I)


def _folder(name: str) -> Path:
    return disk.cache() / "environments" / f"{name}-{platform.machine()}"


def find(name: str) -> str | None:
    """The environment's Python, if it is complete and the Python that it was made from is still there."""
    python = _folder(name) / "bin" / "python"
    return str(python) if (_folder(name) / "complete").exists() and python.exists() else None


def build(
    name: str, bundle: str, extra: str, python: str, uv: Mapping[str, Any], report: Report
) -> str | None:
    folder = _folder(name)
    lock_path = folder.with_name(f"{folder.name}.lock")
    held = disk.lock(lock_path)
    if held is None:
        report("waiting for a worker that shares this disk")
        held = disk.lock(lock_path, wait=True)
    assert held is not None
    with held:
        if find(name) is None:
            shutil.rmtree(folder, ignore_errors=True)
            report("fetching uv")
            _install(str(ensure_uv(uv, disk.cache())), folder, bundle, extra, python, report)
    return find(name)


def _install(uv: str, folder: Path, bundle: str, extra: str, python: str, report: Report) -> None:
    report("preparing Python")
    failure = _run([uv, "venv", "--no-project", "--python", python, str(folder)], bundle, report)
    if failure:
        raise Refusal(f"cannot get Python {python}:\n{failure}", _PYTHON_HINT)
    # Exported and then installed, because `uv sync` would ignore a mirror. The hashes still hold.
    requirements, own_python = str(folder / "requirements.txt"), ["--python", str(folder / "bin" / "python")]
    export = ["export", "--quiet", "--frozen", "--no-default-groups", "--no-emit-project", "--extra", extra]
    install = ["pip", "install", "--require-hashes", "--no-deps", "--compile-bytecode", "-r", requirements]
    report("installing packages")
    for command in ([*export, "--output-file", requirements], install):
        failure = _run([uv, *command, *own_python], bundle, report)
        if failure and _NETWORK_FAULT.search(failure):
            raise Refusal(f"cannot reach the package index:\n{failure}", INDEX_HINT)
        if failure:
            raise Refusal(f"cannot install the trainer's packages:\n{failure}")
    (folder / "complete").touch()


def _run(command: list[str], folder: str, report: Report) -> str | None:
    """Report each line of output. Returns the last lines if the command fails."""
    defaults = {
        "UV_CACHE_DIR": str(disk.cache() / "downloads"),
        "UV_PYTHON_INSTALL_DIR": str(disk.cache() / "pythons"),
        "UV_SYSTEM_CERTS": "1",  # trust what the download of uv itself trusted
    }
    lines = []
    with subprocess.Popen(
        [*command, "--color", "never"],
        cwd=folder,
        env={**defaults, **os.environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            for raw in process.stdout or ():
                line = without_credentials(raw.decode(errors="replace")).strip()
                if line and not line.startswith(("+", "Activate with")):
                    lines.append(line)
                    report(line)
        except BaseException:  # The control node is gone.
            process.kill()
            raise
    return "\n".join(lines[-8:] or [f"exit status {process.returncode}"]) if process.returncode else None
