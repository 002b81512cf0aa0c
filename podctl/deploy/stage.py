"""Put the bundle and the environment on every worker."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from podctl.deploy.environment import TRAINER_PYTHONS, Environment, Facts, locked_uv
from podctl.deploy.progress import READY, Progress
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.transfer.bundle import Bundle, send_bundle
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import WorkError

_BYTES_FOR_LOGS = 100 << 20


@dataclass(frozen=True)
class Staged:
    bundle_folder: str
    python: str
    files_sent: int


def describe_workers(fleet: Fleet) -> Facts:
    return fleet.call(calls.describe, python_versions=TRAINER_PYTHONS).require_all()


def stage(
    fleet: Fleet, bundle: Bundle, environment: Environment, facts: Facts, progress: Progress
) -> Mapping[int, Staged]:
    found = fleet.call(calls.find_environment, name=environment.name).require_all()
    bare = [index for index, python in found.items() if python is None]
    for index, worker in facts.items():
        needed = bundle.size + _BYTES_FOR_LOGS + (environment.bytes_to_install if index in bare else 0)
        if worker["free_bytes"] < needed:
            raise WorkError(
                f"worker {index} has {worker['free_bytes'] / 2**30:.1f} GiB of disk free, "
                f"and needs {needed / 2**30:.1f} GiB.",
                hint="Free some space in its home. Old environments are under ~/.podctl/cache.",
            )
    uv, is_trainers = locked_uv() if bare else {}, environment.extra != "base"
    if bare:
        owner = "trainer" if is_trainers else "uploader"
        progress.say(f"Installing the {owner}'s environment on {name_workers(bare)}. This happens once.")

    def stage_one(agent: Agent) -> Staged:
        index = agent.worker.index
        report = functools.partial(progress.activity, index)
        delivery = send_bundle(agent, bundle, report)
        python = found[index] or agent.call(
            calls.build_environment,
            report=report,
            name=environment.name,
            bundle=delivery.folder,
            extra=environment.extra,
            python=facts[index]["pythons"].get(environment.python_version, environment.python_version),
            uv=uv,
            requirements=list(environment.requirements),
        )
        report(READY)
        return Staged(delivery.folder, python, delivery.files_sent)

    staged = fleet.each(stage_one).require_all()
    sent = max(worker.files_sent for worker in staged.values())
    if is_trainers:
        progress.say(
            f"Staged: sent {sent} of {len(bundle.sources)} files, "
            f"{'installed' if bare else 'reused'} the environment {environment.name}."
        )
    return staged
