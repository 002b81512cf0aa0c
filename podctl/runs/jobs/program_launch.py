"""Check and stage the user's own program."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.bundle import Bundle, send_bundle
from podctl.remote.transfer.copying import list_folder
from podctl.remote.transfer.ignore import Ignored
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import Command, UserCommand
from podctl.runs.jobs.launch import LaunchContext, StagedJob, WorkerCommand
from podctl.runs.jobs.program_environment import ProgramEnvironment
from podctl.runs.jobs.storage import normalize_storage
from podctl.runs.records.record import UserProgram
from podctl.staging.bundle import MAX_STAGED_BYTES, MAX_STAGED_FILES
from podctl.staging.environment import Facts, slice_variables
from podctl.staging.progress import READY, Progress
from podctl.staging.requirements import read_requirements, usual_requirements
from podctl.staging.tpu_check import check_tpus
from trainer.spec.errors import RequestError

_MAX_NAMED = 12
_JAX_COORDINATOR_PORT = 8482  # its own choice on a TPU VM


def describe_program(
    command: list[str], code: Path | None, requirements: str | None, setup: str | None, *, with_trainer: bool
) -> UserProgram:
    """With the paths made absolute, so that a resume works from any folder."""
    if not any(word.strip() for word in command):
        raise RequestError("There is no command after --.", hint="For example: -- python train.py")
    code = code and code.expanduser().resolve()
    if requirements is None:
        path = usual_requirements(code) if code else None
    elif requirements == "none":
        path = None
    else:
        path = Path(requirements).expanduser()
        path = code / path if code and not path.exists() else path
    return UserProgram(
        command=command,
        code=code,
        requirements=path and path.parent.resolve() / path.name,
        setup=setup,
        with_trainer=with_trainer,
    )


class ProgramLaunch:
    """Reads the code and its requirements before any worker is touched."""

    def __init__(self, program: UserProgram, context: LaunchContext) -> None:
        run, pod, options, progress = context.run, context.pod, context.options, context.progress
        if options.overrides or options.hardware:
            raise RequestError("--set and --hardware change a recipe, and this run has none.")
        self._program, self._run, self._pod = program, run, pod
        self._context, self._options, self._progress = context, options, progress
        self._code = _bundle_of(program.code, progress) if program.code else None
        self._requirements = (
            read_requirements(program.requirements, program.code) if program.requirements else None
        )
        self._storage = options.storage and normalize_storage(options.storage, is_local=pod.is_local)

    def check(self, fleet: Fleet, facts: Facts) -> None:
        count, program = len(fleet.workers), self._program
        self._progress.say(f"Pod {self._pod.name}: {count} worker{'s' if count > 1 else ''}.")
        here = [word for line in program.command for word in line.split() if not os.path.isabs(word)]
        if not program.code and (local := next(filter(os.path.isfile, here), None)):
            self._progress.say(f"Without --code nothing is sent, so {local} must be in the workers' homes.")

    def stage(
        self, fleet: Fleet, facts: Facts, variables: Mapping[str, str], *, is_pod_busy: bool
    ) -> StagedJob:
        if self._storage:
            self._pod.settings.storage = self._storage
            self._pod.save()
        self._settle_storage()
        has_tpus = self._options.platform in (None, "tpu") and any(
            each["tpu_chips"] for each in facts.values()
        )
        if has_tpus and not is_pod_busy:
            check_tpus(self._pod, fleet, self._progress, must_be_free=False)
        install = None
        if self._requirements or self._program.with_trainer:
            install = ProgramEnvironment(self._program, self._requirements, self._code, self._context, facts)
        places = self._places_in_the_slice(fleet, facts)

        def stage_one(agent: Agent) -> tuple[WorkerCommand, int]:
            index = agent.worker.index
            report = functools.partial(self._progress.activity, index)
            folder, sent = "~", 0
            if self._code:
                delivery = send_bundle(
                    agent, self._code, report, f"~/.podctl/runs/{self._run.code_folder(index)}"
                )
                folder, sent = delivery.folder, delivery.files_sent
            python, trainer = install(agent, folder) if install else (None, None)
            own = {**self._variables(fleet, index), **variables}
            if trainer:
                own["PYTHONPATH"] = ":".join(filter(None, [trainer, own.get("PYTHONPATH")]))
            if self._program.setup:
                report("running the set-up command")
                place = {"PODCTL_WORKER": str(index), "PODCTL_PROCESS_COUNT": str(len(fleet.workers))}
                agent.call(
                    calls.set_up,
                    report=report,
                    line=self._program.setup,
                    folder=folder,
                    variables=own | place,
                    python=python,
                )
            report(READY)
            process_id, coordinator = places.get(index, (None, None))
            user = UserCommand(folder=folder, python=python, process_id=process_id, coordinator=coordinator)
            command = Command(
                arguments=self._program.command, variables=own, user=user, uploader=None, resume_flags=None
            )
            return WorkerCommand(command, {}), sent

        staged = fleet.each(stage_one).require_all()
        if self._code:
            sent = max(count for _, count in staged.values())
            self._progress.say(f"Staged: sent {sent} of {len(self._code.sources)} files.")
        commands = {index: command for index, (command, _) in staged.items()}
        return StagedJob(commands, {"settings": {}, "program": self._program})

    def _settle_storage(self) -> None:
        """The pod's or, on one that has none, that of the attempt before."""
        before, of_pod = self._program.storage, self._pod.settings.storage
        if before and of_pod and before != of_pod:
            self._progress.say(
                f"warning: $PODCTL_STORAGE is now in this pod's {of_pod}, and was in {before}."
            )
        self._program = self._program.model_copy(update={"storage": of_pod or before})

    def _places_in_the_slice(
        self, fleet: Fleet, facts: Facts
    ) -> dict[int, tuple[int | None, tuple[str, int]]]:
        """Each process's id and coordinator, if worker 0 is not the TPU's first host.

        A bare `jax.distributed.initialize()` serves on that one, whatever the coordinator's address says.
        """
        numbers = {index: each["tpu_worker"] for index, each in facts.items()}
        is_unnumbered = len(facts) > 1 and all(
            each["tpu_chips"] and each["tpu_worker"] is None for each in facts.values()
        )
        if is_unnumbered and (server := self._pod.metadata_server):  # A group's VMs have random names.
            numbers = dict(fleet.call(calls.tpu_worker_in_metadata, server=server).require_all())
        if set(numbers.values()) != set(numbers) or numbers[0] == 0:
            return {}
        first = next(index for index, number in numbers.items() if number == 0)
        address = fleet.workers[first].internal_address
        host, _ = fleet.call_on([first], calls.spare_endpoint, address=address).require_all()[first]
        self._progress.say(f"The TPU's first host is worker {first}, so process ids follow the TPU's order.")
        return {index: (number, (host, _JAX_COORDINATOR_PORT)) for index, number in numbers.items()}

    def _variables(self, fleet: Fleet, index: int) -> dict[str, str]:
        pod, options = self._pod, self._options
        variables = {"PYTHONUNBUFFERED": "1", "PODCTL_RUN": self._run.name}
        if self._program.storage:
            variables["PODCTL_STORAGE"] = f"{self._program.storage}/{self._run.name}"
        if options.platform:
            variables["JAX_PLATFORMS"] = {"gpu": "cuda"}.get(options.platform, options.platform)
        if options.cpu_devices > 1:
            variables["JAX_NUM_CPU_DEVICES"] = str(options.cpu_devices)
        return variables | slice_variables(pod, fleet.workers, index)


def _bundle_of(code: Path, progress: Progress) -> Bundle:
    if not code.is_dir():
        raise RequestError(f"--code: there is no folder {code}.")
    entries, size, ignored = [], 0, Ignored(code)
    for entry in list_folder(code, ignored):
        entries.append(entry)
        size += entry.size
        if len(entries) > MAX_STAGED_FILES or size > MAX_STAGED_BYTES:
            raise RequestError(
                f"--code: at {code / entry.path}, the folder passes the limit of "
                f"{MAX_STAGED_BYTES >> 20} MiB and {MAX_STAGED_FILES:,} files that launch sends.",
                hint="List data and environments in a .gitignore there. `podctl push` sends larger folders.",
            )
    if ignored.left_out:
        progress.say(_what_is_left_out(ignored.left_out))
    return Bundle(entries, lambda path: f"{code}/{path}")


def _what_is_left_out(paths: list[str]) -> str:
    """Those that could be missed come first."""
    paths = sorted(paths, key=lambda path: ("__pycache__" in path, path.count("/", 0, -1), path))
    rest = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    return f"Left out by .gitignore: {', '.join(paths[:_MAX_NAMED])}{rest}. `git add -f` has a file sent."
