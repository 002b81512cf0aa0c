"""Put code and an environment on every worker, for a launch, an operation or the uploader."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from podctl.deploy.bundle import trainer_bundle
from podctl.deploy.environment import (
    CPU_ONLY,
    TRAINER_PYTHONS,
    Environment,
    Facts,
    choose_environment,
    locked_uv,
    pythons_of,
)
from podctl.deploy.launched_files import USER_FILES
from podctl.deploy.progress import READY, Progress
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet, Outcomes
from podctl.remote.ranges import name_workers
from podctl.remote.transfer.bundle import Bundle, send_bundle
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import WorkError
from trainer.spec.operations import REQUEST_VARIABLE, Reply, Request, reply_in

T = TypeVar("T")

# -P keeps the current folder, which may hold a trainer.py of the user's, off the module path.
OPERATION_ARGUMENTS = ["-P", "-m", "trainer.operations"]
_BYTES_FOR_LOGS = 100 << 20


@dataclass(frozen=True)
class Deployed:
    """The paths of the trainer's bundle and of its Python on one worker."""

    bundle_folder: str
    python: str
    files_sent: int

    @property
    def files_root(self) -> str:
        return f"{self.bundle_folder}/{USER_FILES}"

    @property
    def operation_command(self) -> list[str]:
        return [self.python, *OPERATION_ARGUMENTS, self.files_root]

    def search_path(self, variables: Mapping[str, str]) -> str:
        """Return a PYTHONPATH that has the bundle before any folders in the user's `variables`."""
        return ":".join(filter(None, [self.bundle_folder, variables.get("PYTHONPATH")]))

    def ask(
        self, fleet: Fleet, request: Request[Reply], variables: Mapping[str, str] = {}
    ) -> Outcomes[Reply]:
        """Run a short operation on worker 0's CPU, through the agent that is already connected there."""
        variables = {
            **variables,
            **CPU_ONLY,
            "PYTHONPATH": self.search_path(variables),
            REQUEST_VARIABLE: request.encode({}),
        }

        def perform(agent: Agent) -> Reply:
            output = agent.call(calls.output_of, command=self.operation_command, variables=variables)
            return reply_in(json.loads(output.splitlines()[-1]) if output else {}, 0)

        return fleet.each(perform, [0])


def describe_workers(fleet: Fleet) -> Facts:
    return fleet.call(calls.describe, python_versions=TRAINER_PYTHONS).require_all()


def prepare_workers(
    fleet: Fleet, progress: Progress, prepare: Callable[[Agent, calls.Report], T]
) -> Mapping[int, T]:
    """Call `prepare` for all workers at once, and show what each is doing until it is ready."""

    def prepare_one(agent: Agent) -> T:
        report = functools.partial(progress.activity, agent.worker.index)
        result = prepare(agent, report)
        report(READY)
        return result

    return fleet.each(prepare_one).require_all()


def deploy(
    fleet: Fleet, bundle: Bundle, environment: Environment, facts: Facts, progress: Progress
) -> Mapping[int, Deployed]:
    installed = fleet.call(calls.find_environment, name=environment.name).require_all()
    lacking = [index for index, python in installed.items() if python is None]
    for index, worker in facts.items():
        needed = bundle.size + _BYTES_FOR_LOGS + (environment.bytes_to_install if index in lacking else 0)
        if worker["free_bytes"] < needed:
            raise WorkError(
                f"worker {index} has {worker['free_bytes'] / 2**30:.1f} GiB of disk free, "
                f"and needs {needed / 2**30:.1f} GiB.",
                hint="Free some space in its home. Old environments are under ~/.podctl/cache.",
            )
    uv = locked_uv() if lacking else {}
    is_for_trainer = environment.extra != "base"
    if lacking:
        owner = "trainer" if is_for_trainer else "uploader"
        progress.say(f"Installing the {owner}'s environment on {name_workers(lacking)}. This happens once.")

    def deploy_to(agent: Agent, report: calls.Report) -> Deployed:
        index = agent.worker.index
        delivery = send_bundle(agent, bundle, report)
        python = installed[index] or agent.call(
            calls.build_environment,
            report=report,
            name=environment.name,
            bundle=delivery.folder,
            extra=environment.extra,
            python=environment.base_python(facts[index]["pythons"]),
            uv=uv,
            requirements=list(environment.requirements),
        )
        return Deployed(delivery.folder, python, delivery.files_sent)

    deployed = prepare_workers(fleet, progress, deploy_to)
    if is_for_trainer:
        sent = max(worker.files_sent for worker in deployed.values())
        progress.say(
            f"Deployed: sent {sent} of {len(bundle.sources)} files, "
            f"{'installed' if lacking else 'reused'} the environment {environment.name}."
        )
    return deployed


def deploy_uploader(fleet: Fleet, facts: Facts, progress: Progress) -> Mapping[int, Deployed]:
    """Deploy only the uploader, whose environment has none of the trainer's packages.

    A user's program needs it, and so does a pod that is about to be deleted.
    """
    environment = choose_environment(None, pythons_of(facts))
    return deploy(fleet, trainer_bundle(), environment, facts, progress)


def uploader_command(deployed: Deployed, module: str | None, *arguments: str) -> list[str]:
    """Return a command that runs the uploader. It sets PYTHONPATH, since a user's program has its own."""
    python = ["/usr/bin/env", f"PYTHONPATH={deployed.bundle_folder}", deployed.python, "-P"]
    return [*python, "-m", f"trainer.uploader.{module}" if module else "trainer.uploader", *arguments]
