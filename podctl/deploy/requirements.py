"""What the user's own program needs installed: a requirements file, or a pyproject.toml."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

PYPROJECT, PYTHON_VERSION = "pyproject.toml", ".python-version"

_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[ =]*([^\s#]+)", re.MULTILINE)
_LOCAL_PACKAGE = re.compile(r"^\s*(?:-e|--editable|\.)", re.MULTILINE)
_MAX_FILES = 100


@dataclass(frozen=True)
class Requirements:
    path: Path
    files: dict[str, Path]  # all that decide what is installed, by their paths from a common folder
    is_editable: bool  # whether it installs the program's own code
    python: str | None  # as uv takes it: a version, or a range


def usual_requirements(code: Path) -> Path | None:
    project, listed = code / PYPROJECT, code / "requirements.txt"
    if listed.is_file() and not (code / "uv.lock").is_file():
        return listed
    return project if project.is_file() and "project" in _read_project(project) else None


def read_requirements(path: Path, code: Path | None) -> Requirements:
    pinned = (code or path.parent) / PYTHON_VERSION
    lines = read_text(pinned).splitlines() if pinned.is_file() else []
    python = next((line.strip() for line in lines if line.strip() and not line.startswith("#")), None)
    if path.name == PYPROJECT:
        project = _read_project(path)
        files = {
            name: path.with_name(name) for name in (PYPROJECT, "uv.lock") if path.with_name(name).is_file()
        }
        wanted = project.get("project", {}).get("requires-python")
        return Requirements(path, files, "build-system" in project, python or wanted)
    texts, waiting = {}, [path]
    while waiting:
        if (file := Path(os.path.normpath(waiting.pop()))) not in texts:
            texts[file] = read_text(file)
            waiting += (file.parent / name for name in _INCLUDE.findall(texts[file]) if "://" not in name)
        if len(texts) > _MAX_FILES:
            raise RequestError(f"{path} includes more than the limit of {_MAX_FILES} files.")
    top = os.path.commonpath([file.parent for file in texts])
    files = {os.path.relpath(file, top): file for file in texts}
    return Requirements(path, files, any(map(_LOCAL_PACKAGE.search, texts.values())), python)


def _read_project(path: Path) -> dict[str, Any]:
    try:
        project = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RequestError(f"{path} is not valid TOML: {error}.", hint="Fix that line.") from None
    if not isinstance(project.get("project", {}), dict):
        raise RequestError(f"{path}: 'project' is not a table.", hint="Write [project] above its keys.")
    return project
