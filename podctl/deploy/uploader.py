"""The uploader on its own, for a user's program and for a pod that is about to be deleted."""

from collections.abc import Mapping

from podctl.deploy.bundle import trainer_bundle
from podctl.deploy.environment import Facts, choose_environment, pythons_of
from podctl.deploy.progress import Progress
from podctl.deploy.stage import Deployed, deploy
from podctl.remote.agents.fleet import Fleet


def stage_uploader(fleet: Fleet, facts: Facts, progress: Progress) -> Mapping[int, Deployed]:
    """Deploy only the uploader, whose environment has none of the trainer's packages.

    A user's program needs it, and so does a pod that is about to be deleted.
    """
    environment = choose_environment(None, pythons_of(facts))
    return deploy(fleet, trainer_bundle(), environment, facts, progress)


def uploader_command(deployed: Deployed, module: str | None, *arguments: str) -> list[str]:
    """The command sets its own search path, because a user's program has another."""
    name = ".".join(filter(None, ["trainer.uploader", module]))
    return [
        "/usr/bin/env",
        f"PYTHONPATH={deployed.bundle_folder}",
        deployed.python,
        "-P",
        "-m",
        name,
        *arguments,
    ]
