"""All that podctl assumes about the files that Orbax writes for a checkpoint.

podctl's commands cannot ask Orbax, because they run without it. `tests/trainer/test_checkpoints.py` checks
these assumptions against a real save. Any other file in a run's folder is not podctl's to delete.
"""

import re
from collections.abc import Sequence
from typing import Any

from trainer.spec.storage.store import Store
from trainer.spec.tasks import FROZEN_MODELS

COMMIT_MARK = "commit_success.txt"
RECIPE_FILE = "recipe/metadata"  # It holds the JSON of the item `recipe`.
FROZEN = "frozen"  # This folder lies beside the steps, is laid out like one, and has the weights they share.

_TEMPORARY = r"\.orbax-checkpoint-tmp[^/]*"
STEP_FOLDER = re.compile(rf"(0|[1-9]\d*)({_TEMPORARY})?")
FROZEN_FOLDER = re.compile(rf"{FROZEN}({_TEMPORARY})?")


def is_checkpoint_file(name: str) -> bool:
    """Say whether Orbax or TensorStore writes this path in a checkpoint's folder. Drafts have suffixes."""
    array_items = "|".join(("weights", "optimizer", *FROZEN_MODELS))
    pattern = rf"""
        _CHECKPOINT_METADATA[^/]* | commit_success\.txt
        | (data|recipe) ({_TEMPORARY})? / (metadata | commit_success\.txt)
        | ({array_items}) ({_TEMPORARY})? / (
            (_METADATA | _sharding | manifest\.ocdbt) [^/]* | commit_success\.txt
            | (d | array_metadatas | ocdbt\.process_\d+) / .+
        )
    """
    return bool(re.fullmatch(pattern, name, re.VERBOSE))


def completion_marker(place: str) -> str:
    """Name the file that a complete step has. On a disk, Orbax renames the step's folder only at the end."""
    return COMMIT_MARK if place.startswith("gs://") else "_CHECKPOINT_METADATA"


def complete_steps(store: Store, place: str) -> list[int]:
    return [step for step in store.steps() if store.read(f"{step}/{completion_marker(place)}") is not None]


def weight_store(checkpoint: str, path: Sequence[str]) -> dict[str, Any]:
    """Return the spec with which TensorStore opens one array of a checkpoint's weights."""
    base = {"driver": "file", "path": f"{checkpoint}/weights/"}
    if checkpoint.startswith("gs://"):
        bucket, _, folder = base["path"].removeprefix("gs://").partition("/")
        base = {"driver": "gcs", "bucket": bucket, "path": folder}
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": ".".join(path)}}
