"""One Orbax checkpoint for weights, optimizer, data position and recipe. See `docs/formats.md`."""

from dataclasses import asdict, dataclass
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from trainer.data.batch import Positions
from trainer.data.catalog import Catalog
from trainer.spec.errors import WorkError
from trainer.spec.loader import stored_recipe
from trainer.spec.recipe import Recipe
from trainer.step import State

VERSION = 3


@dataclass(frozen=True)
class DataPosition:
    """All that the input needs to go on exactly, on a pod of any size."""

    catalog: Catalog
    tokenizer_revision: str | None
    lanes: Positions
    layout: int = 1  # which is all that version 1 knew


@dataclass(frozen=True)
class Saved:
    step: int
    recipe: Recipe
    data: DataPosition


class Checkpoints:
    def __init__(self, folder: epath.Path, keep: int) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)
        self._saving: int | None = None

    def latest(self) -> Saved | None:
        step = self._manager.latest_step()
        if step is None:
            return None
        # On its own and first: a newer format may hold other items.
        stored = self._restore(step, recipe=ocp.args.JsonRestore())["recipe"]
        if stored["version"] > VERSION:
            raise WorkError(f"{self.folder / str(step)} was saved by a newer podctl.", hint="Upgrade podctl.")
        recipe = stored_recipe(stored["settings"], str(self.folder / str(step))).resolve().recipe
        return Saved(step, recipe, DataPosition(**self._restore(step, data=ocp.args.JsonRestore())["data"]))

    def restore_state(self, step: int, abstract: State) -> State:
        """Each device reads the shards that `abstract` gives it, whatever mesh saved them."""
        restored = self._restore(
            step, **{name: ocp.args.StandardRestore(tree) for name, tree in abstract.items()}
        )
        return {name: restored[name] for name in abstract}

    def save(self, step: int, state: State, recipe: Recipe, data: DataPosition) -> None:
        """Returns once the arrays are copied from the devices; writing goes on in the background."""
        items = ocp.args.Composite(
            **{name: ocp.args.StandardSave(tree) for name, tree in state.items()},
            data=ocp.args.JsonSave(asdict(data)),
            recipe=ocp.args.JsonSave({"version": VERSION, "settings": recipe.to_settings()}),
        )
        self._saving = step
        try:
            self._manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:
            raise self._save_error(error) from error

    def finished_save(self, *, wait: bool) -> int | None:
        """The step whose save has become complete since the last call, if any."""
        if self._saving is None or (not wait and self._manager.is_saving_in_progress()):
            return None
        try:
            self._manager.wait_until_finished()
            self._manager.check_for_errors()
        except (OSError, ValueError) as error:
            raise self._save_error(error) from error
        step, self._saving = self._saving, None
        return step

    def _save_error(self, error: Exception) -> WorkError:
        return WorkError(
            f"Cannot save step {self._saving} to {self.folder}: {error}",
            hint="Check the space and permissions there, then resume the run.",
        )

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax raises plain Exceptions for damaged arrays.
            raise WorkError(
                f"Cannot read the checkpoint {self.folder / str(step)}: {error}",
                hint="If it is damaged, move it out of that folder and resume from the one before.",
            ) from error
