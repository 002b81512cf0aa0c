"""Keep the checkpoints that a run starts from, for as long as it may need them."""

import contextlib
import json
from collections.abc import Sequence

from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.runs.records.run_folder import RunFolder
from podctl.staging.progress import Progress
from podctl.staging.stage import Staged
from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage.pins import Pin


def pin_checkpoints(pins: Sequence[Pin], fleet: Fleet, staged: Staged, progress: Progress) -> None:
    """Through worker 0, since only a worker is sure to reach them."""
    for pin in pins:
        command = [staged.python, "-P", "-m", "trainer.tools.pin_checkpoint", json.dumps(pin)]
        answer = fleet.call_on(
            [0], calls.output_of, command=command, variables={"PYTHONPATH": staged.bundle_folder}
        )
        found = json.loads(answer.require_all()[0].splitlines()[-1])
        if pin.step not in (None, *found["steps"]):
            steps = ", ".join(map(str, found["steps"]))
            raise RequestError(
                f"There is no checkpoint {pin.place}/{pin.step}.",
                hint=f"The saved steps are {steps}."
                if steps
                else "That folder must be reachable from the pod.",
            )
        if found["problem"]:
            progress.say(f"warning: The checkpoint in {pin.place} cannot be pinned: {found['problem']}")


def unpin(pins: Sequence[Pin]) -> None:
    """As far as this machine can."""
    for pin in pins:
        with contextlib.suppress(UserError, OSError):
            pin.remove(lambda place: RunFolder(place).store)
