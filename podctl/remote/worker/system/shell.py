"""How the user's own shell lines are run."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def shell() -> list[str]:
    return [shutil.which("bash", path=os.defpath) or "/bin/sh", "-c"]


def activated(python: str | None, variables: dict[str, str]) -> dict[str, str]:
    """This process's environment and `variables`, with the environment of `python` as the active one."""
    merged = {**os.environ, **variables}
    if python is None:
        return merged
    programs = Path(python).parent
    return {
        **merged,
        "VIRTUAL_ENV": str(programs.parent),
        "PATH": f"{programs}:{merged.get('PATH', os.defpath)}",
    }
