"""The Python environment of the user's own program: its requirements, and the trainer's packages if asked."""

import hashlib
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podctl.deploy.bundle import trainer_bundle
from podctl.deploy.environment import Facts, choose_environment, locked_uv, pythons_of
from podctl.deploy.hardware import usual_platform
from podctl.remote.agents.agent import Agent
from podctl.remote.transfer.bundle import Bundle, send_bundle
from podctl.remote.worker.protocol import calls
from podctl.runs.jobs.launch import LaunchContext
from podctl.runs.records.record import UserProgram
from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

PYPROJECT, PYTHON_VERSION = "pyproject.toml", ".python-version"

_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[ =]*([^\s#]+)", re.MULTILINE)
_LOCAL_PACKAGE = re.compile(r"^\s*(?:-e|--editable|\.)", re.MULTILINE)
_MAX_FILES = 100


@dataclass(frozen=True)
class Requirements:
    path: Path
    files: dict[str, Path]  # the files that decide what is installed, relative to their common folder
    is_editable: bool  # whether it installs the program's own code
    python: str | None  # as uv takes it: a version, or a range


def default_requirements(code: Path) -> Path | None:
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
        files = {file.name: file for file in (path, path.with_name("uv.lock")) if file.is_file()}
        required = project.get("project", {}).get("requires-python")
        return Requirements(path, files, "build-system" in project, python or required)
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


class ProgramEnvironment:
    def __init__(
        self,
        program: UserProgram,
        code: Path | None,
        sent: Bundle | None,
        requirements: Requirements | None,
        context: LaunchContext,
        facts: Facts,
    ) -> None:
        self._facts = facts
        platform = "cpu"
        if program.with_trainer:
            platform = context.options.platform or usual_platform(context.pod, facts)
        self._locked = choose_environment(platform, pythons_of(facts))  # the trainer's own environment
        self._trainer = trainer_bundle() if program.with_trainer else None
        # The lock covers only the trainer's Pythons.
        self._python = requirements.python if requirements and not self._trainer else None
        base = self._locked.name if self._trainer else self._python or self._locked.python_version
        self._is_editable = bool(requirements and requirements.is_editable)
        # An editable install points at one run's code, and a queued run is deployed beside others.
        owner = context.run.id if self._is_editable and context.options.is_queued else ""
        digests = Bundle.of(requirements.files if requirements else {}).digests
        # A set-up command may install more, so it is part of the name.
        described = ascii((digests, base + owner, program.setup))
        self._name = f"own-{hashlib.sha256(described.encode()).hexdigest()[:12]}"
        self._file, self._separate_bundle = _locate_requirements(requirements, code, sent)
        self._uv = locked_uv()  # The lock is parsed here once, and not in every worker's thread.
        if requirements:
            context.progress.say(f"Its packages come from {program.requirements}.")

    def __call__(self, agent: Agent, code: str, report: calls.Report) -> tuple[str, str | None]:
        """Install on a worker whose code is in `code`. Return its Python, and `trainer`'s parent folder."""
        trainer = send_bundle(agent, self._trainer, report).folder if self._trainer else None
        python = agent.call(
            calls.build_user_environment,
            report=report,
            name=self._name,
            code=send_bundle(agent, self._separate_bundle, report).folder if self._separate_bundle else code,
            requirements=self._file,
            python=self._python or self._locked.base_python(self._facts[agent.worker.index]["pythons"]),
            editable=self._is_editable and not self._separate_bundle,
            uv=self._uv,
            trainer=[trainer, self._locked.extra] if trainer else None,
        )
        return python, trainer


def _locate_requirements(
    requirements: Requirements | None, code: Path | None, sent: Bundle | None
) -> tuple[str | None, Bundle | None]:
    """Return the file's path within the code or, if the code lacks it, within a separate bundle."""
    if not requirements:
        return None, None
    # A lock that git ignores is not used.
    needed = (path for path in requirements.files.values() if path.name != "uv.lock")
    if sent and all(os.path.relpath(path, code) in sent.digests for path in needed):
        return os.path.relpath(requirements.path, code), None
    file = next(within for within, path in requirements.files.items() if path == requirements.path)
    return file, Bundle.of(requirements.files)
