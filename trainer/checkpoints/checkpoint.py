"""One Orbax checkpoint for weights, optimizer, data position and recipe. See `docs/formats.md`."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from trainer.checkpoints.integrity import Checksums, State, array_types, digest, inspect_state
from trainer.checkpoints.own_code import CodeDigests
from trainer.checkpoints.retention import expired
from trainer.checkpoints.step_folders import (
    first_foreign_file,
    is_finished,
    list_step_folders,
    remove_checkpoint,
    set_aside,
    step_of,
)
from trainer.data.sources.catalog import Catalog
from trainer.data.stream.positions import Positions
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.compile_cache import Compile, compile_anew
from trainer.runtime.out_of_memory import is_out_of_device_memory
from trainer.spec.errors import FinalError, RequestError, UserError, WorkError, is_disk_full, summary
from trainer.spec.events import Event, encode
from trainer.spec.recipe.loader import stored_recipe
from trainer.spec.recipe.schema import Recipe
from trainer.spec.storage.pins import pins_on
from trainer.spec.storage.record_folder import saved_steps_name

T = TypeVar("T")

VERSION = 10
_FIRST_VERSION_WITH_DIGESTS = 6
_CHUNKS_OF_A_MATRIX, _MIN_CHUNK_BYTES = 16, 1 << 20
_MAX_REASON_CHARACTERS = 200


@dataclass(frozen=True)
class DataPosition:
    """All that the input needs to go on exactly, on a pod of any size."""

    catalog: Catalog
    tokenizer_revision: str | None
    lanes: Positions
    layout: int = 1  # which is all that version 1 knew
    shuffle_keys: Sequence[str] = ()  # see `Pipeline`


@dataclass(frozen=True)
class Saved:
    step: int
    recipe: Recipe
    data: DataPosition
    checksums: Checksums | None = None  # from version 6
    # Before that, one plain sum: of all arrays from version 4, and also of the weights alone from version 5.
    state_sum: int | None = None
    weights_sum: int | None = None
    # From version 10
    code: CodeDigests = field(default_factory=dict)
    spikes: Any = None  # see `SpikeHistory`
    types: dict[str, str] | None = None  # of its arrays, once it has been read


class Checkpoints:
    """Every process must make the same calls in the same order."""

    def __init__(
        self,
        folder: epath.Path,
        keep: int,
        keep_every: int | None = None,
        cluster: Cluster | None = None,
        warn: Callable[[str], None] = print,
    ) -> None:
        self.folder, self._keep, self._keep_every, self._warn = folder, keep, keep_every, warn
        self._cluster = cluster or Cluster(Membership())
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.options.AsyncOptions(post_finalization_callback=self._write_steps),
        )
        # Without Orbax's barrier, at which all would wait for ever for one that met a damaged shard.
        alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={jax.process_index()})
        self._reader = ocp.Checkpointer(ocp.CompositeCheckpointHandler(), multiprocessing_options=alone)
        self.steps, self._unfinished, self._foreign = self._cluster.broadcast(
            lambda: list_step_folders(folder)
        )
        self._damaged: dict[int, str] = {}
        self._saving: tuple[int, Sequence[Event]] | None = None
        self._finishing: threading.Thread | None = None
        self._fault: BaseException | None = None
        for name in self._unfinished:
            if step_of(name) > max(self.steps, default=0):
                warn(f"The checkpoint {folder / name} is only half written, and is passed over.")

    def latest(self) -> Saved | None:
        """The newest that has not proved to be damaged. None only if nothing was ever saved."""
        for step in sorted(set(self.steps) - set(self._damaged), reverse=True):
            if saved := self._everywhere(step, self._read_description):
                return saved
        if self._damaged:
            reasons = "".join(f"\n  {step}: {reason}" for step, reason in self._damaged.items())
            raise FinalError(
                f"No checkpoint in {self.folder} can be read:{reasons}",
                hint="Nothing there was changed. Put a whole checkpoint back and resume, or launch anew.",
            )
        return None

    def exactly(self, step: int) -> Saved:
        """For starting from its weights, where no other step may stand in."""
        return self._unless_damaged(step, self._everywhere(step, self._read_description))

    def restore_weights(self, saved: Saved, abstract: Any) -> Any:
        alone = replace(saved, state_sum=saved.weights_sum)
        return self._unless_damaged(saved.step, self.restore_state(alone, {"weights": abstract}))["weights"]

    def restore_exactly(self, saved: Saved, abstract: State, compile: Compile) -> State:
        """For a branch."""
        return self._unless_damaged(saved.step, self.restore_state(saved, abstract, compile))

    def _unless_damaged(self, step: int, value: T | None) -> T:
        if value is None:
            raise FinalError(
                f"The checkpoint {self.folder / str(step)} cannot be read: {self._damaged[step]}.",
                hint="Name an earlier step. If you changed the tokenizer, its size must stay the same.",
            )
        return value

    def restore_state(self, saved: Saved, abstract: State, compile: Compile = compile_anew) -> State | None:
        """None if it is damaged. Each device reads the shards that `abstract` gives it, from any mesh."""
        if saved.types is not None:
            self._check_types(saved, abstract)
        items = {name: ocp.args.StandardRestore(tree) for name, tree in abstract.items()}
        restored = self._everywhere(saved.step, lambda step: self._restore(step, **items))
        if restored is None:
            return None
        state = {name: restored[name] for name in abstract}
        if mismatch := _mismatch(saved, state, compile):
            self._pass_over(saved.step, mismatch)
            return None
        return state

    def _check_types(self, saved: Saved, abstract: State) -> None:
        """The user's code decides some arrays. Orbax's refusal would look like damage."""
        theirs = {
            name: kind for name, kind in (saved.types or {}).items() if name.partition("/")[0] in abstract
        }
        ours = array_types(abstract)
        if name := next((name for name in theirs | ours if theirs.get(name) != ours.get(name)), None):
            raise RequestError(
                f"The checkpoint {self.folder / str(saved.step)} does not fit: its {name} is "
                f"{theirs.get(name, 'absent')}, and would now be {ours.get(name, 'absent')}.",
                hint="Your own code, its options and the tokenizer must give the same arrays as they did.",
            )

    def check_can_save(self, will_save: Callable[[int], bool]) -> None:
        """Before training, so that no steps are lost to a file that lies where a checkpoint must go."""

        def find_obstacle() -> str | None:
            names = [*map(str, self._damaged), *self._unfinished, *self._foreign]
            found = (first_foreign_file(self.folder / name) for name in names if will_save(step_of(name)))
            return next(map(str, filter(None, found)), None)

        if obstacle := self._cluster.broadcast(find_obstacle):
            raise _in_the_way(obstacle)

    def set_damaged_aside(self) -> None:
        """Once an earlier one has been restored. None is deleted: the fault may have been in the reading."""

        def move() -> list[str]:
            return [str(set_aside(self.folder / str(step))) for step in self._damaged]

        try:
            places = self._cluster.broadcast(move)
        except OSError as error:
            raise WorkError(
                f"Cannot move a damaged checkpoint in {self.folder} aside: {summary(error)}.",
                hint="Check the space and permissions there, then resume the run.",
            ) from None
        for place in places:
            self._warn(f"A damaged checkpoint was moved to {place}, which podctl never deletes.")
        self.steps, self._damaged = sorted(set(self.steps) - set(self._damaged)), {}

    def save(self, saved: Saved, state: State, steps: Sequence[Event]) -> None:
        """Returns once the arrays are copied from the devices; writing goes on in the background.

        `steps` are the events since the last save.
        """
        data, settings = asdict(saved.data), saved.recipe.to_settings()
        stored = {"version": VERSION, "settings": settings, "checksums": saved.checksums}
        stored |= {
            "data_digest": digest(data),
            "types": array_types(state),
            "code": saved.code,
            "spikes": saved.spikes,
        }
        items = ocp.args.Composite(
            **{
                name: ocp.args.StandardSave(tree, _chunking(tree) if name == "weights" else None)
                for name, tree in state.items()
            },
            data=ocp.args.JsonSave(data),
            recipe=ocp.args.JsonSave(stored | {"digest": digest(stored)}),
        )
        try:
            if obstacle := self._cluster.broadcast(lambda: self._make_way_for(saved.step)):
                raise _in_the_way(obstacle)
            self._saving = saved.step, steps
            self._writer.save(self.folder / str(saved.step), args=items)
        except (OSError, ValueError) as error:
            raise self._save_error(saved.step, error) from error
        self._finishing = threading.Thread(target=self._finish, args=(saved.step,), daemon=True)
        self._finishing.start()

    def finished_save(self, *, wait: bool) -> int | None:
        """The step whose save has become complete since the last call, if any."""
        if not (self._saving and self._finishing) or (self._finishing.is_alive() and not wait):
            return None
        self._finishing.join()
        (step, _), self._saving = self._saving, None
        if isinstance(self._fault, OSError | ValueError):
            raise self._save_error(step, self._fault) from self._fault
        if self._fault:
            raise self._fault
        return step

    def _make_way_for(self, step: int) -> str | None:
        """Remove a half-written checkpoint of this step. Returns whatever is still in its place."""
        path = self.folder / str(step)
        if path.name in self._unfinished and not is_finished(path):
            remove_checkpoint(path)
        return str(first_foreign_file(path) or path) if path.exists() else None

    def _read_description(self, step: int) -> Saved:
        # On its own and first: a newer format may hold other items.
        stored, path = self._restore(step, recipe=ocp.args.JsonRestore())["recipe"], self.folder / str(step)
        version, stated = stored["version"], stored.pop("digest", None)
        # Tried whatever the version says, since that number may be what is damaged.
        digested_versions = range(_FIRST_VERSION_WITH_DIGESTS, VERSION + 1)
        matches = [number for number in digested_versions if stated == digest(stored | {"version": number})]
        has_digests = version in digested_versions
        if matches != [version] * has_digests:
            raise ValueError("its recipe does not match its digest")
        if version > VERSION:
            raise FinalError(f"{path} was saved by a newer podctl.", hint="Upgrade podctl.")
        data = self._restore(step, data=ocp.args.JsonRestore())["data"]
        if has_digests and stored["data_digest"] != digest(data):
            raise ValueError("its data position does not match its digest")
        if version in (4, 5) and stated != digest([stored["settings"], data]):
            raise ValueError("its recipe or its data position does not match their digest")
        recipe = stored_recipe(stored["settings"], str(path)).resolve().recipe
        if has_digests:
            newer = {name: stored[name] for name in ("code", "spikes", "types") if name in stored}
            return Saved(step, recipe, DataPosition(**data), stored["checksums"], **newer)
        sums = [stored[name] for name in ("checksum", "weights_checksum")[: max(version - 3, 0)]]
        return Saved(step, recipe, DataPosition(**data), None, *sums)

    def _restore(self, step: int, **items: Any) -> Any:
        return self._reader.restore(self.folder / str(step), args=ocp.args.Composite(**items))

    def _everywhere(self, step: int, read: Callable[[int], T]) -> T | None:
        """None on every process if it fails on any."""
        value, reason = None, None
        try:
            value = read(step)
        except Exception as error:  # Orbax raises plain Exceptions for damaged arrays.
            is_no_damage = isinstance(error, jax.errors.JaxRuntimeError) and is_out_of_device_memory(error)
            if is_no_damage or isinstance(error, FinalError | MemoryError):
                raise
            reason = summary(error.__cause__ or error)[:_MAX_REASON_CHARACTERS].rstrip(".")
        if reason := next(filter(None, self._cluster.gather(reason)), None):
            self._pass_over(step, reason)
            return None
        return value

    def _pass_over(self, step: int, reason: str) -> None:
        self._damaged[step] = reason
        self._warn(f"The checkpoint {self.folder / str(step)} is damaged, and is passed over: {reason}.")

    def _write_steps(self) -> None:
        """Before the checkpoint counts, so that no saved step's metrics can be lost with the pod."""
        assert self._saving is not None
        step, events = self._saving
        path = self.folder / saved_steps_name(step)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(map(encode, events)))

    def _finish(self, step: int) -> None:
        try:
            self._writer.wait_until_finished()
        except BaseException as fault:
            self._fault = fault
            return
        whole = {*self.steps, step}
        gone = self._unless_pinned(expired(whole, step, self._keep, self._keep_every))
        # Only now is the folder surely ours: with a finished step in it, any other launch is refused.
        unfinished, self._unfinished = self._unfinished, []
        self.steps = sorted(whole - set(gone))
        for name in [*map(str, gone), *unfinished] if self._cluster.is_leader else ():
            path = self.folder / name
            try:
                if not (name in unfinished and is_finished(path)):
                    remove_checkpoint(path)
            except Exception as error:  # Each storage back end has errors of its own.
                self._warn(f"Cannot remove the old checkpoint {path}: {summary(error)}.")

    def _unless_pinned(self, steps: list[int]) -> list[int]:
        """Only the leader removes any, and so only it looks."""
        try:
            pins = pins_on(str(self.folder)) if steps and self._cluster.is_leader else ()
        except (UserError, OSError) as error:
            self._warn(f"No old checkpoint is removed, since other runs may need them: {summary(error)}")
            return []
        return [step for step in steps if all(pin.step != step for pin in pins)]

    def _save_error(self, step: int, error: Exception) -> WorkError:
        if is_disk_full(error):
            return FinalError(
                f"Cannot save step {step}: the disk of {self.folder} is full.",
                hint="Earlier checkpoints are whole. Free some space or lower checkpoint.keep, and resume.",
            )
        return WorkError(
            f"Cannot save step {step} to {self.folder}: {error}",
            hint="Check the space and permissions there, then resume the run.",
        )


def _chunking(weights: Any) -> Any:
    """No chunk spans two layers, or much of a large matrix, so that an export reads a little at a time."""

    def of_array(path: tuple[Any, ...], array: jax.Array) -> ocp.SaveArgs:
        is_stacked = path[0].key == "layers"
        size = array.nbytes // (len(array) if is_stacked else 1)
        most = max(size // _CHUNKS_OF_A_MATRIX, _MIN_CHUNK_BYTES)
        return ocp.SaveArgs(chunk_byte_size=most, shard_axes=(0,) if is_stacked else ())

    return jax.tree.map_with_path(of_array, weights)


def _mismatch(saved: Saved, state: State, compile: Compile) -> str | None:
    if saved.checksums is not None:
        found = inspect_state(state, compile).checksums
        wrong = [name for name in found if found[name] != saved.checksums.get(name)]
        return f"{wrong[0]} does not match its checksum" if wrong else None
    if saved.state_sum is not None:
        sums = inspect_state(state, compile, by_position=False).checksums.values()
        return None if sum(sums) % 2**32 == saved.state_sum else "its arrays do not match their checksum"
    return None


def _in_the_way(path: str) -> FinalError:
    return FinalError(
        f"{path} lies where a checkpoint must go, and this run did not write it.",
        hint="Move it out of the run's folder, and resume.",
    )
