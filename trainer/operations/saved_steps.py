"""`python -m trainer.operations.saved_steps FOLDER`: list the saved steps from a worker."""

import json
import os
import sys

from trainer.spec.errors import UserError
from trainer.spec.storage.checkpoint_files import proof_of_completion
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.store import open_store


def main(place: str) -> None:
    store = open_store(os.path.expanduser(place))
    proof = proof_of_completion(place)
    complete = (step for step in reversed(store.steps()) if store.read(f"{step}/{proof}") is not None)
    print(json.dumps({"newest": next(complete, None), "owner": owner_of(store)}))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (UserError, OSError) as error:
        sys.exit(str(error))
