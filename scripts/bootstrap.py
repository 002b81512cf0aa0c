"""From a checkout and a bare Python to a locked environment. Everything lands inside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 (this is where an old Python is told so)
    sys.exit("podctl needs Python 3.11 or newer.")

import tomllib

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
sys.path.insert(0, str(ROOT))

from podctl.remote.worker.agent.installing import ensure_uv  # noqa: E402
from podctl.remote.worker.protocol.errors import Refusal  # noqa: E402

NEWEST_LOCKED_PYTHON = (3, 14)


def uv() -> str:
    """The uv that the lock names, fetched as a worker fetches it."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text(encoding="utf-8"))["package"]
    try:
        return str(ensure_uv(next(package for package in packages if package["name"] == "uv"), TOOLS))
    except Refusal as refusal:
        sys.exit(f"error: {refusal.message}")


def run(*command: str | Path, **variables: str) -> None:
    environment = {"UV_SYSTEM_CERTS": "1", **os.environ, **variables}
    environment.pop("VIRTUAL_ENV", None)
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        sys.exit(f"error: this failed: {' '.join(map(str, command))}")


def sync(folder: Path, *options: str, python: str | None = None) -> Path:
    """Make `folder` match the lock, and return its `bin`."""
    if not folder.exists():
        print(f"Setting up {folder.relative_to(ROOT)}", file=sys.stderr, flush=True)
    python = python or (sys.executable if sys.version_info[:2] <= NEWEST_LOCKED_PYTHON else "3.12")
    run(uv(), "sync", "--quiet", "--frozen", "--python", python, *options, UV_PROJECT_ENVIRONMENT=str(folder))
    return folder / "bin"
