"""`python -m trainer.operations.pin_checkpoint add|remove PIN`: pin a checkpoint from a worker."""

import json
import os
import sys

from trainer.spec.errors import UserError, summary
from trainer.spec.storage.checkpoint_files import complete_steps
from trainer.spec.storage.pins import Pin
from trainer.spec.storage.store import open_store


def add(pin: Pin) -> dict[str, object]:
    """The steps are listed after the pin is written, so one that is listed will stay."""
    problem, place = None, os.path.expanduser(pin.place)
    try:
        pin.write()
    except (UserError, OSError) as error:  # Somebody else's run may be readable, and no more.
        problem = summary(error)
    steps = complete_steps(open_store(place), place)
    if not problem and pin.step not in (None, *steps):
        pin.remove()
    return {"steps": steps, "problem": problem}


if __name__ == "__main__":
    try:
        named = Pin(*json.loads(sys.argv[2]))
        if sys.argv[1] == "remove":
            named.remove()
        print(json.dumps(add(named) if sys.argv[1] == "add" else None))
    except (UserError, OSError) as error:
        sys.exit(str(error))
