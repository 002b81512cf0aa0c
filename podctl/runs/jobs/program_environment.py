"""The Python environment of the user's own program: its requirements, and the trainer's packages if asked."""

import functools
import hashlib
import os

from podctl.deploy.bundle import trainer_bundle
from podctl.deploy.environment import Facts, choose_environment, locked_uv, pythons_of
from podctl.deploy.hardware import usual_platform
from podctl.deploy.requirements import Requirements
from podctl.remote.agents.agent import Agent
from podctl.remote.transfer.bundle import Bundle, send_bundle
from podctl.remote.worker.protocol import calls
from podctl.runs.jobs.launch import LaunchContext
from podctl.runs.jobs.program_code import ProgramCode
from podctl.runs.records.record import UserProgram


class ProgramEnvironment:
    def __init__(
        self,
        program: UserProgram,
        code: ProgramCode,
        context: LaunchContext,
        facts: Facts,
    ) -> None:
        wanted = self._wanted = code.requirements
        self._code = code
        self._progress, self._facts = context.progress, facts
        platform = (
            (context.options.platform or usual_platform(context.pod, facts))
            if program.with_trainer
            else "cpu"
        )
        self._trainers = choose_environment(platform, pythons_of(facts))
        self._trainer = trainer_bundle() if program.with_trainer else None
        # The lock covers only the trainer's Pythons.
        self._python = wanted.python if wanted and not self._trainer else None
        base = self._trainers.name if self._trainer else self._python or self._trainers.python_version
        # An editable install points at one run's code, and a queued run is staged beside others.
        owner = context.run.id if wanted and wanted.is_editable and context.options.is_queued else ""
        # A set-up command may install more, so it is part of the name.
        described = ascii((Bundle.of(wanted.files if wanted else {}).digests, base + owner, program.setup))
        self._name = f"own-{hashlib.sha256(described.encode()).hexdigest()[:12]}"
        self._file, self._apart = self._find_file(wanted)
        if wanted:
            self._progress.say(f"Its packages come from {program.requirements}.")

    def __call__(self, agent: Agent, code: str) -> tuple[str, str | None]:
        """Takes a worker and its copy of the code. Returns its Python, and the folder that has `trainer`."""
        index, version = agent.worker.index, self._trainers.python_version
        report = functools.partial(self._progress.activity, index)
        trainer = send_bundle(agent, self._trainer, report).folder if self._trainer else None
        python = agent.call(
            calls.build_user_environment,
            report=report,
            name=self._name,
            code=send_bundle(agent, self._apart, report).folder if self._apart else code,
            requirements=self._file,
            python=self._python or self._facts[index]["pythons"].get(version, version),
            editable=bool(self._wanted and self._wanted.is_editable and not self._apart),
            uv=locked_uv(),
            trainer=[trainer, self._trainers.extra] if trainer else None,
        )
        return python, trainer

    def _find_file(self, wanted: Requirements | None) -> tuple[str | None, Bundle | None]:
        """Its path within the code, or in a bundle of its own. A lock that git ignores is done without."""
        if not wanted:
            return None, None
        code, sent = self._code.folder, self._code.sent
        needed = (path for path in wanted.files.values() if path.name != "uv.lock")
        if sent and all(os.path.relpath(path, code) in sent.digests for path in needed):
            return os.path.relpath(wanted.path, code), None
        file = next(within for within, path in wanted.files.items() if path == wanted.path)
        return file, Bundle.of(wanted.files)
