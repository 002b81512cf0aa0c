"""`python -m trainer.tools.pin_checkpoint PIN`: keep a checkpoint, with a worker's credentials."""

import json
import os
import sys

from trainer.spec.errors import UserError, summary
from trainer.spec.storage.checkpoint_files import complete_steps
from trainer.spec.storage.pins import Pin
from trainer.spec.storage.store import open_store


def main(pin: Pin) -> None:
    """The steps are listed after the pin is written, so one that is listed will stay."""
    problem, place = None, os.path.expanduser(pin.place)
    try:
        pin.write()
    except (UserError, OSError) as error:  # Somebody else's run may be readable, and no more.
        problem = summary(error)
    steps = complete_steps(open_store(place), place)
    if not problem and pin.step not in (None, *steps):
        pin.remove()
    print(json.dumps({"steps": steps, "problem": problem}))


if __name__ == "__main__":
    try:
        main(Pin(*json.loads(sys.argv[1])))
    except (UserError, OSError) as error:
        sys.exit(str(error))
