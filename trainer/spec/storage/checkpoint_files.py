"""The names that a checkpoint is made of. Any other file in a run's folder is not podctl's to delete."""

import re

from trainer.spec.storage.store import Store

_TEMPORARY = r"\.orbax-checkpoint-tmp[^/]*"
STEP_FOLDER = re.compile(rf"(0|[1-9]\d*)({_TEMPORARY})?")
# What Orbax and TensorStore write in a step's folder. A file that is being written may have a suffix.
CHECKPOINT_FILE = re.compile(
    rf"""
    _CHECKPOINT_METADATA[^/]* | commit_success\.txt
    | (data|recipe) ({_TEMPORARY})? / (metadata | commit_success\.txt)
    | (weights|optimizer|reference|reward_model) ({_TEMPORARY})? / (
        (_METADATA | _sharding | manifest\.ocdbt) [^/]* | commit_success\.txt
        | (d | array_metadatas | ocdbt\.process_\d+) / .+
    )
    """,
    re.VERBOSE,
)


def proof_of_completion(place: str) -> str:
    """On a disk a step gets its name once it is complete, and in a bucket a mark."""
    return "commit_success.txt" if place.startswith("gs://") else "_CHECKPOINT_METADATA"


def complete_steps(store: Store, place: str) -> list[int]:
    return [step for step in store.steps() if store.read(f"{step}/{proof_of_completion(place)}") is not None]
