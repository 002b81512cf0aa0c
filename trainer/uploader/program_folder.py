"""`python -m trainer.uploader.program_folder PLACE RUN_ID` prints whether a program may have that folder."""

import json
import os
import sys

from trainer.spec.errors import UserError
from trainer.spec.storage.claim import is_free_for
from trainer.spec.storage.store import open_store

if __name__ == "__main__":
    try:
        print(json.dumps(is_free_for(open_store(os.path.expanduser(sys.argv[1])), sys.argv[2])))
    except UserError as error:
        sys.exit(error.with_hint)
