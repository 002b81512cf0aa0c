"""Build Python environments with the locked uv: the trainer's from the lock, or a program's own."""

from __future__ import annotations

import base64
import collections
import contextlib
import hashlib
import html
import http.client
import io
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path
from typing import Any, Iterator, Mapping

from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.errors import Refusal
from ..system import disk
from ..system.process_tree import MARK, ProcessTree, activated_environment, shell
from .preflight import environment_folder, find_environment

_PYTHON_HINT = (
    "Install that Python on the worker, or set UV_PYTHON_INSTALL_MIRROR to a mirror of "
    "python-build-standalone that the worker can reach."
)
_CONSTRAINTS = "locked.txt"  # in an environment that has the trainer's packages
_CONFLICT_HINT = "Check the names and versions. The trainer's own packages keep their locked versions."
_UV_NOISE = ("+", "Activate with")
_NETWORK_FAULT = re.compile(r"failed to (fetch|download)|error sending request|dns error|timed out", re.I)
_HTTP_STATUS = re.compile(r"(?:error \(|returned a )([45]\d\d(?: [A-Z][a-z]+)*)")

INDEX_HINT = (
    "The worker needs a route to a package index, once. Give it one (a NAT or a proxy), "
    "or set UV_DEFAULT_INDEX to a mirror that it can reach."
)
_TIMEOUT_SECONDS = 20


@implements(calls.build_environment)
def build_environment(
    name: str,
    bundle: str,
    extra: str,
    python: str,
    uv: Mapping[str, Any],
    report: calls.Report,
    requirements: list[str],
) -> str:
    with _building(name, report) as folder:
        if find_environment(name=name) is None:
            _install_trainer_packages(folder, bundle, extra, python, uv, report)
            if requirements:
                (listed := folder / "own.txt").write_text("\n".join(requirements), encoding="utf-8")
                installer = _Installer(folder, str(folder), uv, "the recipe's requirements", report)
                installer.install("-r", str(listed))
            (folder / "complete").touch()
    return str(folder / "bin" / "python")


def _install_trainer_packages(
    folder: Path, bundle: str, extra: str, python: str, uv: Mapping[str, Any], report: calls.Report
) -> None:
    what, extras = "the trainer's packages", extra.split("+")
    installer = _Installer(folder, bundle, uv, what, report)
    installer.create(python)
    if "tpu" in extras:  # Install libtpu first, to fail early if the index does not serve it.
        installer.install_pinned("libtpu", os.path.join(bundle, "libtpu.txt"))
    locked = installer.export("--no-default-groups", *(f"--extra={one}" for one in extras if one != "base"))
    # Skip compiling bytecode: the first run compiles only what it imports, which is far quicker.
    installer.install_pinned(what, locked)
    shutil.copyfile(locked, folder / _CONSTRAINTS)


@implements(calls.build_user_environment)
def build_user_environment(
    name: str,
    code: str,
    requirements: str | None,
    python: str,
    editable: bool,
    uv: Mapping[str, Any],
    report: calls.Report,
    trainer: list[str] | None,
) -> str:
    with _building(name, report) as folder:
        source = Path(code, requirements or "")
        is_project = source.name == "pyproject.toml"
        installer = _Installer(
            folder, str(source.parent) if is_project else code, uv, str(requirements), report
        )
        is_new = find_environment(name=name) is None
        if is_new:
            if trainer:
                _install_trainer_packages(folder, trainer[0], trainer[1], python, uv, report)
            else:
                installer.create(python)
            installer.add_pip_shim()
        if is_project and is_new:
            is_locked = source.with_name("uv.lock").exists()
            installer.install("-r", installer.export("--no-dev", "--no-hashes") if is_locked else str(source))
        if is_project and editable:
            installer.install("--no-deps", "-e", ".")
        if requirements and not is_project and (is_new or editable):
            installer.install("-r", str(source))
        (folder / "complete").touch()
    return str(folder / "bin" / "python")


@implements(calls.set_up)
def set_up(
    line: str, folder: str, variables: dict[str, str], python: str | None, report: calls.Report
) -> None:
    changes = {**_uv_defaults(), **activated_environment(python, variables)}
    failure = _run([*shell(), line], os.path.expanduser(folder), changes, report)
    if failure:
        raise Refusal(f"the set-up command failed:\n{failure}", "Nothing was started.")


@contextlib.contextmanager
def _building(name: str, report: calls.Report) -> Iterator[Path]:
    if fault := disk.unwritable_cache() or disk.noexec_cache():
        raise fault
    folder = environment_folder(name)
    lock_path = folder.with_name(f"{folder.name}.lock")
    held = disk.lock(lock_path)
    if held is None:
        report("waiting for a worker that shares this disk")
        held = disk.lock(lock_path, wait=True)
    assert held is not None
    with held:
        yield folder


class _Installer:
    def __init__(
        self, folder: Path, project: str, uv: Mapping[str, Any], what: str, report: calls.Report
    ) -> None:
        report("fetching uv")
        self._uv = str(ensure_uv(uv, disk.cache()))
        self._folder, self._project, self._what, self._report = folder, project, what, report
        self._python = str(folder / "bin" / "python")

    def create(self, python: str) -> None:
        self._report("preparing Python")
        shutil.rmtree(self._folder, ignore_errors=True)
        failure = self._run("venv", "--no-project", "--python", python, str(self._folder))
        if failure:
            raise Refusal(f"cannot get Python {python}:\n{failure}", _PYTHON_HINT)

    def add_pip_shim(self) -> None:
        """Otherwise `pip install` in a set-up command would quietly install somewhere else."""
        (self._folder / "bin" / "uv").symlink_to(self._uv)
        script = f'#!/bin/sh\nexec {shlex.quote(self._uv)} pip "$@"\n'
        for name in ("pip", "pip3"):
            disk.write_atomically(self._folder / "bin" / name, script.encode(), 0o755)

    def export(self, *selection: str) -> str:
        """Export the lock as a requirements file, because `uv sync` would ignore a mirror."""
        path = str(self._folder / "requirements.txt")
        self._require("export", "--quiet", "--frozen", "--no-emit-project", *selection, "--output-file", path)
        return path

    def install(self, *arguments: str) -> None:
        self._report("installing packages")
        if not (locked := self._folder / _CONSTRAINTS).exists():
            self._require("pip", "install", *arguments)
        else:
            self._require("pip", "install", "--constraints", str(locked), *arguments, hint=_CONFLICT_HINT)

    def install_pinned(self, what: str, requirements: str) -> None:
        """Install exact versions. An error has a one-line summary, followed by uv's output."""
        self._report(f"installing {what}")
        exactly = ("--require-hashes", "--no-deps", "-r", requirements, "--python", self._python)
        # In or below our project, uv would obey its `exclude-dependencies` and skip libtpu without a word.
        # --no-config would also drop a mirror that the machine's own uv.toml names.
        failure = self._run("pip", "install", "--directory", "/", *exactly)
        if failure:
            cause, hint = _diagnose(failure)
            raise Refusal(f"cannot install {what}: {cause}.\n{failure}", hint)

    def _require(self, *arguments: str, hint: str | None = None) -> None:
        failure = self._run(*arguments, "--python", self._python)
        if failure and _NETWORK_FAULT.search(failure):
            raise Refusal(f"cannot reach the package index:\n{failure}", INDEX_HINT)
        if failure:
            raise Refusal(f"cannot install {self._what}:\n{failure}", hint)

    def _run(self, *arguments: str) -> str | None:
        command = [self._uv, *arguments, "--color", "never"]
        return _run(command, self._project, {**_uv_defaults(), **os.environ}, self._report, _UV_NOISE)


def _diagnose(failure: str) -> tuple[str, str | None]:
    """Return why uv could not install pinned packages, and a hint."""
    other_index = "Set UV_DEFAULT_INDEX to an index that serves it."
    if status := _HTTP_STATUS.search(failure):
        return f"the package index answered {status[1]}", other_index
    if "No solution found" in failure:
        return "the package index has no wheel of the pinned version for this machine", other_index
    if re.search("Hash mismatch|Computed:", failure):
        return "a download does not match its pinned hash", "Check the mirror or proxy."
    last_cause = failure.rpartition("\n")[2].rpartition("cause: ")[2].rstrip(".")
    if _NETWORK_FAULT.search(failure):
        return f"cannot reach the package index ({last_cause})", INDEX_HINT
    return last_cause, None


def _uv_defaults() -> dict[str, str]:
    return {
        "UV_CACHE_DIR": str(disk.cache() / "downloads"),
        "UV_PYTHON_INSTALL_DIR": str(disk.cache() / "pythons"),
        "UV_SYSTEM_CERTS": "1",  # Use the system's certificates, as the download of uv did.
    }


def _run(
    command: list[str],
    folder: str,
    variables: dict[str, str],
    report: calls.Report,
    ignored_prefixes: tuple[str, ...] = (),
) -> str | None:
    """Run a command and report its output as progress. Return its last lines if it fails, or else None."""
    lines: collections.deque[str] = collections.deque(maxlen=8)
    # Use a file, since a daemon that the command starts would hold a pipe open, or die when it closes.
    with tempfile.NamedTemporaryFile() as written, open(written.name, "rb") as output:
        tree = ProcessTree()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**variables, MARK: tree.mark},
            stdin=subprocess.DEVNULL,
            stdout=written,
            stderr=written,
            start_new_session=True,
        )
        try:
            rest, has_ended = b"", False
            while not has_ended:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                has_ended = process.returncode is not None
                *whole, rest = re.split(rb"[\r\n]", rest + output.read() + (b"\n" if has_ended else b""))
                texts = (without_credentials(raw[:500].decode(errors="replace")).strip() for raw in whole)
                fresh = [text for text in texts if text and not text.startswith(ignored_prefixes)]
                lines.extend(fresh)
                if fresh and not process.returncode:  # The caller reports a failure.
                    report(fresh[-1])
        except BaseException:  # The control node is gone.
            tree.end()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return "\n".join(lines or [f"exit status {process.returncode}"]) if process.returncode else None


def without_credentials(text: str) -> str:
    return re.sub(r"(://)[^/\s]*@", r"\1", text)


def ensure_uv(package: Mapping[str, Any], folder: Path) -> Path:
    """`package` is uv's own entry in `uv.lock`."""
    binary = folder / f"uv-{package['version']}-{platform.machine()}"
    if binary.exists():
        return binary
    wheel = _wheel_for_this_machine(package)
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL", "")
    index = re.sub(r"^[\w-]+=", "", index)  # uv allows NAME=URL
    try:
        content = _download(_url_on_mirror(index, wheel["url"]) if index else wheel["url"])
    except (OSError, ValueError, http.client.HTTPException) as error:
        where = index or package["source"]["registry"]
        message = f"cannot reach the package index {where}: {getattr(error, 'reason', error)}."
        if isinstance(error, urllib.error.HTTPError):
            message = f"cannot fetch uv: the package index {where} answered {error.code} {error.reason}."
        raise Refusal(without_credentials(message), INDEX_HINT) from None
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != wheel["hash"]:
        raise Refusal("the download of uv does not match the lock's hash.", "Check the mirror or proxy.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
        disk.write_atomically(binary, archive.read(member), mode=0o755)
    return binary


def _wheel_for_this_machine(package: Mapping[str, Any]) -> Mapping[str, str]:
    system = {"linux": "manylinux", "darwin": "macosx"}.get(sys.platform)
    for wheel in package["wheels"]:
        if re.search(rf"{system}[\d_]*_{re.escape(platform.machine())}\.", wheel["url"]):
            return wheel
    raise Refusal(
        f"uv has no build for {sys.platform} on {platform.machine()}.", "Workers run Linux on x86-64 or Arm."
    )


def _url_on_mirror(index: str, locked_url: str) -> str:
    """Return the URL of the locked file on a mirror, from the mirror's page for uv (PEP 503)."""
    page, filename = index.rstrip("/") + "/uv/", locked_url.rpartition("/")[2]
    for link in re.findall(r"""href=["']([^"'#]*)""", _download(page).decode(errors="replace")):
        if urllib.parse.unquote(urllib.parse.urlsplit(link).path).endswith(filename):
            return urllib.parse.urljoin(page, html.unescape(link))
    raise ValueError(f"it does not offer {filename}")


def _download(url: str) -> bytes:
    parts = urllib.parse.urlsplit(url)
    request = urllib.request.Request(without_credentials(url))
    if parts.username:
        login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login).decode())
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        return response.read()
