"""Save an iterator's state with Orbax, so that another number of hosts can restore it. Grain's own cannot."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import grain
import jax
import orbax.checkpoint as ocp
from etils import epath

from trainer.spec.errors import WorkError


class DatasetHandler(ocp.CheckpointHandler):
    """Each host writes its own state, and reads all of them. Orbax stores this class's name."""

    def save(self, directory: epath.Path, args: "DatasetSave") -> None:
        name = f"host-{jax.process_index()}-of-{jax.process_count()}.json"
        (directory / name).write_text(json.dumps(args.item.get_state()))

    def restore(self, directory: epath.Path, args: "DatasetRestore") -> grain.DatasetIterator:
        states = []
        for path in sorted(directory.glob("host-*.json")):
            try:
                states.append(json.loads(path.read_bytes()))
            except ValueError:
                raise WorkError(f"{path} is damaged. Restore an earlier step.") from None
        if not states:
            raise WorkError(f"{directory} holds no state that DatasetSave wrote.")
        args.item.set_state(functools.reduce(_joined, states))
        return args.item


def _joined(first: Any, second: Any) -> Any:
    """Merge two hosts' states. They differ only in their lanes, which Grain may have nested at any depth."""
    if isinstance(first, dict) and isinstance(second, dict):
        return second | {key: _joined(value, second.get(key)) for key, value in first.items()}
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return list(map(_joined, first, second))
    return first


@ocp.args.register_with_handler(DatasetHandler, for_save=True)
@dataclass
class DatasetSave(ocp.args.CheckpointArgs):
    """Orbax's argument for saving `item`, an iterator of `open_dataset`.

    The iterator may also be wrapped in Grain's `map` or prefetching.
    """

    item: grain.DatasetIterator


@ocp.args.register_with_handler(DatasetHandler, for_restore=True)
@dataclass
class DatasetRestore(ocp.args.CheckpointArgs):
    """Orbax's argument for moving `item`, a new iterator, to the position that `DatasetSave` saved.

    It works on a pod of any size, whereas Grain's `CheckpointRestore` needs the same size. Like a resume, it
    refuses changed files and changed keys, and keeps a Hub data set at its commit. Files in the current
    folder are identified by their path from there.
    """

    item: grain.DatasetIterator
