"""Check the checkpoints that an attempt starts from, and pin them for as long as it may need them.

Worker 0 is asked before the attempt is recorded, so that a refusal leaves the run as it was.
"""

import contextlib
from collections.abc import Sequence

from podctl.deploy.deployment import Deployed
from podctl.remote.agents.fleet import Fleet
from podctl.runs.jobs.launch import LaunchContext
from podctl.runs.records.presence import was_interrupted
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder, run_at
from podctl.runs.records.snapshot import final_snapshot
from trainer.spec import operations
from trainer.spec.errors import RequestError, UserError
from trainer.spec.operations import request
from trainer.spec.storage.claim import name_taken_error
from trainer.spec.storage.pins import Pin


def newest_step(
    context: LaunchContext, fleet: Fleet, deployed: Deployed, place: str, last_saved: int
) -> int | None:
    """Return the step from which a resume continues."""
    newest, owner = deployed.ask(fleet, request(operations.newest_checkpoint, place=place)).require_all()[0]
    if newest is not None and owner not in (None, context.run.id):
        raise name_taken_error(place)
    if newest is not None and newest < last_saved:
        key = context.run.key
        context.progress.say(
            f"warning: {key} had saved step {last_saved}, but the newest checkpoint in {place} "
            f"is step {newest}, so it goes back there. `podctl metrics {key} --replaced` keeps the rest."
        )
    return newest


def awaited_run(context: LaunchContext, place: str) -> Run:
    """Return the run that was still going when `model.from` named it. The new run must queue behind it."""
    origin = run_at(place)
    if origin is None:
        raise RequestError(f"There is no run in {place} to wait for.", hint="Name it as run:NAME.")
    key, pod = origin.key, origin.latest.pod
    instead = f"To take one of its checkpoints so far, name the step: run:{key}@STEP"
    if was_interrupted(origin):
        raise RequestError(
            f"{key} was interrupted, so its final weights do not exist yet.",
            hint=f"`podctl watch {key}` brings it back. {instead}",
        )
    if not (context.options.is_queued and origin.latest.is_on(context.pod.ref)):
        raise RequestError(
            f"{key} is still going on {pod}, so its final weights do not exist yet.",
            hint=f"To wait for them, add --queue --pod {pod}. {instead}",
        )
    return origin


def pin_checkpoints(pins: Sequence[Pin], fleet: Fleet, deployed: Deployed) -> None:
    for pin in pins:
        saved, problem = deployed.ask(fleet, request(operations.add_pin, pin=pin)).require_all()[0]
        if pin.step not in (None, *saved):
            steps = ", ".join(map(str, saved))
            raise RequestError(
                f"There is no checkpoint {pin.place}/{pin.step}.",
                hint=f"The saved steps are {steps}."
                if steps
                else "That folder must be reachable from the pod.",
            )
        # Only a run that is still saving removes checkpoints, and never its newest.
        if problem and pin.step is not None and _may_still_save(pin.place):
            raise RequestError(
                f"The run in {pin.place} is still going, and may delete step {pin.step} before it is read. "
                f"The pin that prevents this cannot be written: {problem}",
                hint="Give the pod write access there, or copy that checkpoint and name the copy.",
            )


def withdraw_pins(pins: Sequence[Pin], fleet: Fleet, deployed: Deployed) -> None:
    """Undo `pin_checkpoints` for a run that does not start after all. A failure is ignored."""
    for pin in pins:
        deployed.ask(fleet, request(operations.remove_pin, pin=pin))


def remove_reachable_pins(pins: Sequence[Pin]) -> None:
    for pin in pins:
        with contextlib.suppress(UserError, OSError):
            pin.remove(lambda place: RunFolder(place).store)


def _may_still_save(place: str) -> bool:
    if not (run := run_at(place)):
        return False
    if final := final_snapshot(run, run.latest):
        return final.is_recoverable
    return not RunFolder(place).has_verdict(run.latest)
