"""Delete a pod only once it is due, and only once all that its runs have made exists elsewhere."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from podctl.deploy.deployment import deploy_uploader, describe_workers, uploader_command
from podctl.deploy.environment import forwarded_variables
from podctl.deploy.progress import Progress
from podctl.pods.pod import Pod
from podctl.pods.registry import recall_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import RunOutputs
from podctl.runs.jobs.storage import outlives_pod
from podctl.runs.records.record import Attempt, Run, runs_on_machines_of
from podctl.runs.supervisor.survey import poll_runs
from trainer.spec.errors import RequestError, UserError, WorkError, counted, first_few

_MAX_NAMED = 3


def check_self_deletion(pod: Pod, fleet: Fleet) -> None:
    """Worker 0 asks with its own token, because the project's policy does not show inherited roles."""
    if not (server := pod.metadata_server):
        return
    permission, test_url, pod_url, how_to_grant = pod.deletion_permission()
    problem = fleet.call_first(
        calls.why_it_may_not_delete, permission=permission, test_url=test_url, pod_url=pod_url, server=server
    )
    if problem:
        raise RequestError(
            f"--on-finish delete: the service account of {pod.name} may not delete it: {problem}.",
            hint=f"{how_to_grant} Or leave the option out, and run `podctl pod delete {pod.name}` yourself.",
        )


def owed_deletion(run: Run) -> str | None:
    """Return None unless the pod must be deleted once the queue that holds `run` is empty.

    It must if a run of that queue has succeeded with `--on-finish delete`, and none has been stopped since.
    The result is then the storage for the pod's files, which is empty if that run had none.
    """
    last, neighbours = run.latest, runs_on_machines_of(run)
    earlier = [
        attempt
        for other in neighbours
        for attempt in other.attempts
        if attempt.machines == last.machines and attempt.started <= last.started
    ]
    began = max((attempt.started for attempt in earlier if _found_pod_idle(attempt)), default=0)
    queue = [other for other in neighbours if other.latest.started >= began]
    queue.sort(key=lambda other: other.rank)
    if not any(other.latest.rules.on_finish == "delete" or other.latest.owed_deletion for other in queue):
        return None
    storage = next(filter(None, (other.latest.owed_deletion for other in queue)), None)
    for other, state in poll_runs(queue)[0]:
        if state.state == "succeeded" and other.latest.rules.on_finish == "delete":
            storage = other.latest.storage or ""
        elif state.state == "stopped" and state.has_started:
            storage = None
    return storage


def _found_pod_idle(attempt: Attempt) -> bool:
    """An attempt that found the pod idle begins a new queue, to which no earlier deletion applies."""
    return not (attempt.queue and (attempt.queue.ahead or attempt.queue.behind))


def rescue_outputs(pod: Pod, runs: Sequence[Run], storage: str | None, progress: Progress) -> None:
    """Copy what any run has only on the pod to its storage, or else to `storage`. Raise if that fails.

    `runs` are those that this machine knows on the pod. A pod that is lost has no disks to read.
    """
    discard = f"`podctl pod delete {pod.name} --discard` deletes the pod with those files."
    at_risk = [run for run in runs if run.may_write_to_pod and _shares_machines(pod, run.latest)]
    if at_risk and (state := pod.state_that_keeps_disks):
        raise WorkError(
            f"{at_risk[0].key} may have files only on {pod.name}, which is {state}. Nothing was deleted.",
            hint="Start the pod, or wait until it is READY, and try again. "
            f"One slice of a multislice can be reached as `--pod {pod.name}-N`. {discard}",
        )
    with contextlib.ExitStack() as stack:
        try:
            workers = [dataclasses.replace(worker, booting_until=0) for worker in pod.describe_workers()]
            fleet, count = stack.enter_context(Fleet(workers)), len(workers)
            listed = fleet.each(
                lambda agent: agent.call(calls.list_outputs, worker=agent.worker.index, workers=count)
            ).require_all()
        except UserError as error:
            if not (at_risk and recall_pod(pod.ref).describe_workers()):  # It may be deleting itself.
                return
            raise WorkError(
                f"{at_risk[0].key} may have files only on {pod.name}, so it stays. {error.message}",
                hint=f"Try again once its workers answer. {discard}",
            ) from None
        if not (outputs := _describe(listed)):
            return
        storage = storage or pod.settings.storage
        if not (storage and outlives_pod(fleet, storage)):
            raise RequestError(
                f"{pod.name} has no storage, and the only copy of {outputs}. Nothing was deleted.",
                hint=f"Give it one to copy them to: podctl pod add {pod.name} --storage gs://BUCKET/PATH\n"
                f"{discard}",
            )
        progress.say(f"Copying to the storage what is only on {pod.name}: {outputs}.")
        fleet.call(calls.set_variables, variables=forwarded_variables(pod)).require_all()
        uploaders = deploy_uploader(fleet, describe_workers(fleet), progress)
        copied = fleet.each(
            lambda agent: agent.call(
                calls.rescue_outputs,
                command=uploader_command(uploaders[agent.worker.index], "rescue", "save", storage),
                worker=agent.worker.index,
                workers=count,
            )
        )
    if copied.errors:
        raise WorkError(f"{copied.describe_errors()}\nNothing was deleted.", hint=discard)
    places = {name: place for answer in copied.values.values() for name, place in answer.items()}
    for name, place in places.items():
        progress.say(f"The files of {name} are now in {place}.")


def _shares_machines(pod: Pod, attempt: Attempt) -> bool:
    """One shared machine is enough, since a multislice may have lost or replaced a slice."""
    return pod.machines == attempt.machines or not set(pod.machines).isdisjoint(attempt.machines)


def _describe(listed: Mapping[int, Sequence[RunOutputs]]) -> str:
    files: dict[str, list[str]] = {}
    for run in (run for runs in listed.values() for run in runs if run["files"]):
        files.setdefault(run["name"], []).extend(run["files"].values())
    parts = [f"{counted(len(paths), 'file')} of {name} (such as {paths[0]})" for name, paths in files.items()]
    return first_few(parts, _MAX_NAMED)
