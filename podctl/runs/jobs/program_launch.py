"""Check and deploy the user's own program."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from podctl.deploy.deployment import Deployed, deploy_uploader, prepare_workers, uploader_command
from podctl.deploy.environment import Facts, slice_variables
from podctl.deploy.reservation import check_tpus
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.bundle import Delivery, send_bundle
from podctl.remote.worker.files.outputs import PROGRAM
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import Command, UserCommand
from podctl.runs.jobs.job import UnpackBundle
from podctl.runs.jobs.launch import DeployedJob, Launch, LaunchContext, WorkerCommand, uploader_flags
from podctl.runs.jobs.program_code import (
    ProgramCode,
    current_code,
    format_paths,
    launched_here,
    stored_code,
)
from podctl.runs.jobs.program_environment import ProgramEnvironment, default_requirements
from podctl.runs.jobs.storage import check_outlives_pod, check_storage, normalize_storage
from podctl.runs.records.record import Run, UserProgram
from trainer.spec.errors import RequestError, counted
from trainer.spec.sources.files import is_url
from trainer.spec.storage.store import storage_of

_JAX_COORDINATOR_PORT = 8482  # JAX's default on a TPU VM


def describe_program(
    command: list[str], code: Path | None, requirements: str | None, setup: str | None, *, with_trainer: bool
) -> UserProgram:
    """Make the paths absolute, so that a resume works from any folder."""
    if not any(word.strip() for word in command):
        raise RequestError("There is no command after --.", hint="For example: -- python train.py")
    code = code and code.expanduser().resolve()
    if requirements is None:
        path = default_requirements(code) if code else None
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


def launch_program(program: UserProgram, context: LaunchContext) -> Launch:
    return _ProgramLaunch(program, current_code(program, context.progress.say), context)


def resume_program(context: LaunchContext, unpack: UnpackBundle) -> Launch:
    """A watcher restarts the launched code. A manual resume sends the current code, if it is here."""
    run, say = context.run, context.progress.say
    program, original = program_to_resume(run), launched_here(run)
    has_current = original is not None and (original.code is None or original.code.is_dir())
    # A run of record version 7 or earlier has no bundle.
    if original and ((has_current and not context.options.recovery) or not run.latest.bundle):
        code = current_code(program, say)
        if code.stored and run.latest.bundle not in (None, code.stored.name):
            say(f"The code has changed since {run.key} last started, and is sent as it is now.")
    elif unpacked := unpack():
        code = stored_code(run, program, unpacked)
        if not context.options.recovery:
            say(f"This machine does not have the code of {run.key}, so it comes from the stored bundle.")
    elif program.code or program.requirements:
        raise RequestError(
            f"The code that {run.key} was launched with is neither on this machine nor in its storage.",
            hint="Resume it from the machine that launched it, or launch it again.",
        )
    else:
        code = current_code(program, say)
    return _ProgramLaunch(program, code, context)


def program_to_resume(run: Run) -> UserProgram:
    latest = run.latest.program
    assert latest is not None
    program = (launched_here(run) or latest).model_copy(update={"storage": latest.storage})
    if not program.command:
        raise RequestError(
            f"The command of {run.key} may hold a secret, so only the machine that launched it has it.",
            hint="Watch or resume it there. To avoid this, pass secrets with --env.",
        )
    return program


class _ProgramLaunch:
    def __init__(self, program: UserProgram, code: ProgramCode, context: LaunchContext) -> None:
        pod, options = context.pod, context.options
        if options.overrides or options.hardware:
            raise RequestError("--set and --hardware change a recipe, and this run has none.")
        self._program = program.model_copy(update={"dotenv_files": code.dotenv_files})
        self._run, self._pod, self._code = context.run, pod, code
        self._context, self._options, self._progress = context, options, context.progress
        self._given_storage = options.storage and normalize_storage(options.storage, is_local=pod.is_local)

    def check(self, fleet: Fleet, facts: Facts) -> None:
        program = self._program
        self._progress.say(f"Pod {self._pod.name}: {counted(len(fleet.workers), 'worker')}.")
        words = [word for line in program.command for word in line.split() if not os.path.isabs(word)]
        if not program.code and (local := next(filter(os.path.isfile, words), None)):
            self._progress.say(f"Without --code nothing is sent, so {local} must be in the workers' homes.")
        self._program.storage = self._choose_storage(fleet)
        check_outlives_pod(self._context, fleet, self._program.storage)

    def deploy(
        self, fleet: Fleet, facts: Facts, variables: Mapping[str, str], *, is_pod_busy: bool
    ) -> DeployedJob:
        has_tpus = any(worker["tpu_chips"] for worker in facts.values())
        if has_tpus and self._options.platform in (None, "tpu") and not is_pod_busy:
            check_tpus(self._pod, fleet, self._progress, must_be_free=False)
        storage, uploaders = self._program.storage, None
        if storage:
            uploaders = deploy_uploader(fleet, facts, self._progress)
            self._check_folder(fleet, uploaders[0], storage)
        code, install = self._code, None
        if code.requirements or self._program.with_trainer:
            install = ProgramEnvironment(
                self._program, code.folder, code.sent, code.requirements, self._context, facts
            )
        processes = self._jax_processes(fleet, facts)

        def prepare(agent: Agent, report: calls.Report) -> tuple[WorkerCommand, Delivery]:
            index = agent.worker.index
            delivery = self._send_code(agent, uploaders[index] if uploaders else None, report)
            folder = delivery.folder
            python, trainer = install(agent, folder, report) if install else (None, None)
            merged = {**self._variables(fleet, index), **variables}
            if trainer:
                merged["PYTHONPATH"] = ":".join(filter(None, [trainer, merged.get("PYTHONPATH")]))
            if self._program.setup:
                report("running the set-up command")
                place = {"PODCTL_WORKER": str(index), "PODCTL_PROCESS_COUNT": str(len(fleet.workers))}
                agent.call(
                    calls.set_up,
                    report=report,
                    line=self._program.setup,
                    folder=folder,
                    variables=merged | place,
                    python=python,
                )
            uploader = self._uploader(agent, uploaders[index], report) if uploaders else None
            process_id, coordinator = processes.get(index, (None, None))
            user = UserCommand(folder=folder, python=python, process_id=process_id, coordinator=coordinator)
            command = Command(
                arguments=self._program.command,
                variables=merged,
                user=user,
                uploader=uploader,
                resume_flags=None,
                xla_flags={},
            )
            # Before a pod in a cloud is deleted, this tells its workers where to look for the run's files.
            note = json.dumps({"storage": storage, "runs_in_home": not self._program.code})
            return WorkerCommand(command, {PROGRAM: note} if self._pod.ref.is_in_cloud else {}), delivery

        prepared = prepare_workers(fleet, self._progress, prepare)
        self._report_code([delivery for _, delivery in prepared.values()])
        stored = self._code.stored
        return DeployedJob(
            {index: command for index, (command, _) in prepared.items()},
            {"settings": {}, "program": self._program, "bundle": stored and stored.name},
            bundle=stored,
            storage_to_remember=self._given_storage,
            uploaders=uploaders,
        )

    def _choose_storage(self, fleet: Fleet) -> str | None:
        """A resumed run keeps its storage, unless that is a folder which this pod does not have."""
        run, chosen = self._run, self._given_storage or self._pod.settings.storage
        before = storage_of(run.found_at) if run.found_at else self._program.storage
        if not before or not chosen or before == chosen or is_url(before):
            return before or chosen
        if fleet.call_first(calls.is_folder, path=before):
            return before
        self._progress.say(f"{self._pod.name} does not have {before}, so $PODCTL_STORAGE is now in {chosen}.")
        return chosen

    def _check_folder(self, fleet: Fleet, uploader: Deployed, storage: str) -> None:
        """Two runs in one `$PODCTL_STORAGE` would overwrite each other's checkpoints, or resume from them."""
        if self._options.policy["on_finish"] == "delete":
            check_storage(fleet, storage, None)
        place = f"{storage}/{self._run.name}"
        command = uploader_command(uploader, "rescue", "is-free", place, self._run.id)
        if not json.loads(fleet.call_first(calls.output_of, command=command, variables={})):
            raise RequestError(
                f"{place} belongs to another run of this name.",
                hint=f"Choose another --name, or go on with that run: podctl resume {place}",
            )

    def _send_code(self, agent: Agent, uploader: Deployed | None, report: calls.Report) -> Delivery:
        """Send the code. On new machines, first restore the files that were rescued from the earlier pod."""
        run, index = self._run, agent.worker.index
        folder = f"~/.podctl/runs/{run.code_folder(index)}" if self._code.sent else "~"
        if uploader and any(attempt.machines not in ([], self._pod.machines) for attempt in run.attempts):
            report("fetching its files from the storage")
            place = f"{self._program.storage}/{run.name}"
            command = uploader_command(uploader, "rescue", "restore", place, str(index), folder)
            agent.call(calls.output_of, command=command, variables={})
        return send_bundle(agent, self._code.sent, report, folder) if self._code.sent else Delivery(folder, 0)

    def _report_code(self, deliveries: list[Delivery]) -> None:
        if self._code.sent:
            sent = max(delivery.files_sent for delivery in deliveries)
            self._progress.say(f"Deployed: sent {sent} of {len(self._code.sent.sources)} files.")
        if kept := {path for delivery in deliveries for path in delivery.kept}:
            self._progress.say(f"Kept as the program wrote them: {format_paths(list(kept))}.")

    def _uploader(self, agent: Agent, uploader: Deployed, report: calls.Report) -> list[str]:
        run, index = self._run, agent.worker.index
        flags = [f"--program={self._program.storage}/{run.name}", *uploader_flags(self._context, index)]
        if self._code.stored and index == 0:  # The program may change its own copy before the upload.
            flags.append(f"--bundle={send_bundle(agent, self._code.stored, report).folder}")
        return uploader_command(uploader, None, *flags)

    def _jax_processes(self, fleet: Fleet, facts: Facts) -> dict[int, tuple[int | None, tuple[str, int]]]:
        """Return each worker's process ID and coordinator, if worker 0 is not the TPU's first host.

        A bare `jax.distributed.initialize()` serves on that host, whatever the coordinator's address says.
        """
        numbers = {index: worker["tpu_worker"] for index, worker in facts.items()}
        is_unnumbered = len(facts) > 1 and all(
            worker["tpu_chips"] and worker["tpu_worker"] is None for worker in facts.values()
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
