"""Choose the folder for a run's checkpoints, and check it before any environment is installed."""

import os
import secrets

from podctl.home import home
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.runs.jobs.launch import LaunchContext
from trainer.spec.errors import RequestError, unshared_folder_error
from trainer.spec.recipe.loader import ResolvedRecipe
from trainer.spec.sources.files import is_url

_IN_WORKERS_HOME = "~/.podctl/checkpoints"


def normalize_storage(folder: str, *, is_local: bool, start: str | os.PathLike[str] = ".") -> str:
    """A relative folder starts at `start` on a local pod, and at the workers' home on any other."""
    if is_url(folder):
        scheme, _, path = folder.partition("://")
        if scheme != "gs" or not path.strip("/"):
            raise RequestError(
                f"Checkpoints cannot go to {folder}.", hint="Use gs://BUCKET/PATH, or a folder."
            )
        return folder.rstrip("/")
    if folder.startswith(("/", "~")):
        return os.path.normpath(folder)
    return os.path.abspath(os.path.join(start, folder)) if is_local else f"~/{os.path.normpath(folder)}"


def choose_storage(context: LaunchContext, resolved: ResolvedRecipe) -> tuple[str, bool]:
    """Return the folder for a recipe's checkpoints, and whether the pod should remember it."""
    pod, options = context.pod, context.options
    if options.storage:
        return normalize_storage(options.storage, is_local=pod.is_local), True
    in_recipe, place = resolved.recipe.checkpoint.dir, resolved.place_of("checkpoint", "dir")
    if in_recipe and pod.is_local and is_url(in_recipe) and not place.is_override:
        context.progress.say(
            f"Not using {in_recipe}: a local pod writes to a bucket only with --storage or --set."
        )
    elif in_recipe:
        return normalize_storage(in_recipe, is_local=pod.is_local, start=place.folder), False
    if pod.settings.storage:
        return pod.settings.storage, False
    if pod.is_local:
        return str(home() / "checkpoints"), False
    if (pod.size > 1 or pod.ref.is_in_cloud) and (answer := options.ask_storage()):
        return normalize_storage(answer, is_local=False), True
    return _IN_WORKERS_HOME, False


def claim_export_folder(context: LaunchContext, resolved: ResolvedRecipe, folder: str) -> str:
    """Return the normalized folder. No two runs of one launch may export to the same one."""
    name, start = context.run.name, resolved.place_of("export").folder
    normalized = normalize_storage(folder, is_local=context.pod.is_local, start=start)
    if (other := context.exports.setdefault(normalized, name)) != name:
        raise RequestError(
            f"export: {other} writes to {folder} too.",
            hint="With `export: true`, each run writes to its own folder.",
        )
    return normalized


def check_storage(fleet: Fleet, folder: str, new_run: str | None) -> None:
    """Check early that all workers share the folder. The trainer checks again later, and checks buckets."""
    if is_url(folder):
        return
    marker = f"{folder}/.podctl-check-{secrets.token_hex(8)}"
    fleet.call_on([0], calls.leave_marker, path=marker).require_all()
    seen = fleet.call(calls.sees_marker, path=marker)
    fleet.call_on([0], calls.remove_marker, path=marker)
    if unshared := [index for index, sees in seen.require_all().items() if not sees]:
        raise unshared_folder_error(folder, reader=unshared[0], writer=0)
    if new_run and fleet.call_first(calls.has_checkpoints, folder=f"{folder}/{new_run}"):
        raise RequestError(
            f"{folder}/{new_run} already holds the checkpoints of a run of this name.",
            hint="Choose another --name.",
        )


def outlives_pod(fleet: Fleet, folder: str) -> bool:
    count = len(fleet.workers)
    return is_url(folder) or not fleet.call_first(calls.is_on_own_disk, place=folder, workers=count)


def check_outlives_pod(context: LaunchContext, fleet: Fleet, folder: str | None) -> None:
    """Refuse a run whose results would be lost when its pod is deleted or preempted."""
    pod, deletes = context.pod, context.options.policy.get("on_finish") == "delete"
    if context.options.recovery or not (deletes or (folder and pod.is_spot)):
        return
    if folder and outlives_pod(fleet, folder):
        return
    place = f"{folder} is on its own disk" if folder else "it has no storage to copy the run's files to"
    raise RequestError(
        f"--on-finish delete would delete {pod.name}, and {place}."
        if deletes
        else f"{pod.name} is a spot pod, and {place}, so a preemption would take all that the run has saved.",
        hint="Save to a bucket, with --storage gs://BUCKET/PATH.",
    )
