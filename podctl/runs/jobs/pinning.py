"""Keep the checkpoints that a run starts from, for as long as it may need them."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from podctl.deploy.stage import Staged
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.runs.records.places import run_at
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.snapshot import final_snapshot
from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage.pins import Pin


def pin_checkpoints(pins: Sequence[Pin], fleet: Fleet, staged: Staged) -> None:
    """Through worker 0, since only a worker is sure to reach them."""
    for pin in pins:
        found = _on_worker("add", pin, fleet, staged)
        if pin.step not in (None, *found["steps"]):
            steps = ", ".join(map(str, found["steps"]))
            raise RequestError(
                f"There is no checkpoint {pin.place}/{pin.step}.",
                hint=f"The saved steps are {steps}."
                if steps
                else "That folder must be reachable from the pod.",
            )
        # Only a run that is still saving removes checkpoints, and never its newest.
        if found["problem"] and pin.step is not None and _may_still_save(pin.place):
            raise RequestError(
                f"The run in {pin.place} is still going, and may delete step {pin.step} before it is read. "
                f"The pin that prevents this cannot be written: {found['problem']}",
                hint="Give the pod write access there, or copy that checkpoint and name the copy.",
            )


def withdraw_pins(pins: Sequence[Pin], fleet: Fleet, staged: Staged) -> None:
    """For a run that does not start after all."""
    for pin in pins:
        with contextlib.suppress(UserError):
            _on_worker("remove", pin, fleet, staged)


def unpin(pins: Sequence[Pin]) -> None:
    """As far as this machine can."""
    for pin in pins:
        with contextlib.suppress(UserError, OSError):
            pin.remove(lambda place: RunFolder(place).store)


def _on_worker(action: str, pin: Pin, fleet: Fleet, staged: Staged) -> Any:
    command = [staged.python, "-P", "-m", "trainer.operations.pin_checkpoint", action, json.dumps(pin)]
    answer = fleet.call_on(
        [0], calls.output_of, command=command, variables={"PYTHONPATH": staged.bundle_folder}
    )
    return json.loads(answer.require_all()[0].splitlines()[-1])


def _may_still_save(place: str) -> bool:
    if not (run := run_at(place)):
        return False
    if final := final_snapshot(run, run.latest):
        return final.is_recoverable
    return not any(state.get("verdict") for state in RunFolder(place).states(run.latest).values())
