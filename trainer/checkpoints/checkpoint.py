"""Save the weights, optimizer, data position and recipe as one Orbax checkpoint. See `docs/formats.md`.

Weights that no step changes are saved once, in a folder beside the steps, so that a resume does not need the
weights that the run started from. Each step has their checksums, and so accepts no others.
"""

import contextlib
import json
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.serialization.replica_slices import get_replica_slices  # The lock pins Orbax.

from trainer.checkpoints.arrays import first_mismatch, restore_args, save_args, without_rounding
from trainer.checkpoints.integrity import (
    Checksums,
    State,
    array_types,
    compile_inspection,
    digest,
    inspect_state,
    name_of,
    split_state,
)
from trainer.checkpoints.own_code import CodeDigests
from trainer.checkpoints.retention import Milestones, expired, with_milestones
from trainer.checkpoints.step_folders import (
    first_foreign_file,
    is_finished,
    list_step_folders,
    remove_checkpoint,
    remove_frozen,
    set_aside,
    step_of,
)
from trainer.data.sources.catalog import Catalog
from trainer.data.sources.conventions import (
    DEFAULT_CONVENTIONS,
    LAYOUT,
    READABLE_LAYOUTS,
    Conventions,
    migrate,
)
from trainer.data.stream.batch import Positions
from trainer.models.adapters import with_overrides
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.compile_cache import Compile, compile_anew
from trainer.runtime.hardware import is_out_of_device_memory
from trainer.spec.errors import (
    FinalError,
    RequestError,
    TransientError,
    UserError,
    WorkError,
    is_disk_full,
    summary,
)
from trainer.spec.events import Event, encode
from trainer.spec.faults import is_transient, with_retries
from trainer.spec.recipe.loader import stored_recipe
from trainer.spec.recipe.schema import Recipe
from trainer.spec.storage.checkpoint_files import FROZEN, RECIPE_FILE, completion_marker
from trainer.spec.storage.pins import pins_on
from trainer.spec.storage.record_folder import saved_steps_name
from trainer.spec.stored import check_version

T = TypeVar("T")

VERSION = 11
_RELEASED_VERSIONS, _VERSIONS_WITH_DIGESTS = (3, 10), (10, VERSION)
_MAX_REASON_CHARACTERS = 200
_OUTAGE_HINT = "The checkpoints there are whole. Resume the run once the storage answers again."
FROZEN_HINT = (
    f"All of the run's steps need the folder `{FROZEN}` beside them. Copy it from the original run, from a "
    "branch, or from a new run of the recipe as it was launched."
)


@dataclass(frozen=True)
class DataPosition:
    """The state from which the input resumes exactly, on a pod of any size."""

    catalog: Catalog
    tokenizer_revision: str | None
    lanes: Positions
    layout: int = LAYOUT
    shuffle_keys: Sequence[str] = ()  # see `Pipeline`
    conventions: Conventions = DEFAULT_CONVENTIONS


@dataclass(frozen=True)
class SavedRun:
    """A checkpoint's contents other than its arrays."""

    step: int
    recipe: Recipe
    data: DataPosition
    # Version 10 added these.
    checksums: Checksums | None = None
    code: CodeDigests = field(default_factory=dict)
    spikes: Any = None  # see `SpikeHistory`
    types: dict[str, str] | None = None  # the arrays' types and shapes; set only when a checkpoint is read
    # Version 11 added these.
    schedule: dict[str, Any] | None = None  # see `Schedule`
    losses: dict[str, Any] | None = None  # see `LossMonitor`
    strategy: dict[str, Any] | None = None  # the mesh, remat and accumulation, and the devices that they suit
    frozen: dict[str, str] = field(default_factory=dict)  # the part of `types` for the arrays in `FROZEN`
    notice: str | None = None  # a message for the resuming run, if the data position was migrated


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
            async_options=ocp.options.AsyncOptions(post_finalization_callback=self._write_events),
        )
        # Read without Orbax's barrier, where all processes would wait for ever for one that met a damaged
        # shard.
        alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={jax.process_index()})
        self._reader = ocp.Checkpointer(ocp.CompositeCheckpointHandler(), multiprocessing_options=alone)
        self.steps, self._unfinished, self._foreign = self._cluster.broadcast(
            lambda: list_step_folders(folder)
        )
        self._damaged: dict[int, str] = {}
        self._repair_hint: str | None = None
        self._saving: tuple[int, Sequence[Event]] | None = None
        self._background = ThreadPoolExecutor(1, "checkpoints")  # It finishes saves and removes, in order.
        self._finishing: Future[None] | None = None
        self._milestones: Milestones = {}
        self._knows_milestones = False
        self._good: int | None = None
        for name in self._unfinished:
            if step_of(name) > max(self.steps, default=0):
                warn(f"The checkpoint {folder / name} is only half written, and is passed over.")

    def latest(self) -> SavedRun | None:
        """Return the newest checkpoint that is not known to be damaged, or None if nothing was ever saved."""
        for step in sorted(set(self.steps) - set(self._damaged), reverse=True):
            if saved := self._read_everywhere(step, self._read_description):
                return saved
        if self._damaged:
            reasons = "".join(f"\n  {step}: {reason}" for step, reason in self._damaged.items())
            raise FinalError(
                f"No checkpoint in {self.folder} can be read:{reasons}",
                hint="Nothing there was changed. "
                + (self._repair_hint or "Put a whole checkpoint back and resume, or launch anew."),
            )
        return None

    def exactly(self, step: int) -> SavedRun:
        """Return this step's checkpoint, and raise if it is damaged."""
        return self._unless_damaged(step, self._read_everywhere(step, self._read_description))

    def restore_exactly(
        self,
        saved: SavedRun,
        abstract: State,
        compile: Compile = compile_anew,
        only: Container[str] | None = None,
    ) -> State:
        return self._unless_damaged(saved.step, self.restore_state(saved, abstract, compile, only))

    def _unless_damaged(self, step: int, value: T | None) -> T:
        if value is None:
            raise unreadable_error(str(self.folder / str(step)), self._damaged[step], self._repair_hint)
        return value

    def restore_state(
        self,
        saved: SavedRun,
        abstract: State,
        compile: Compile = compile_anew,
        only: Container[str] | None = None,
    ) -> State | None:
        """Restore onto the shardings of `abstract`, whichever mesh saved it. Return None if it is damaged.

        `only` names the weights to read. One that was saved in float32 is never rounded, whatever its type
        in `abstract`.
        """
        if saved.types is not None:
            self._check_types(saved, abstract)
        abstract = abstract if only is None else split_state(abstract, only)[0]
        frozen, trained = split_state(without_rounding(saved.types or {}, abstract), saved.frozen)
        state: State = {}
        for folder, part in ((str(saved.step), trained), (FROZEN, frozen)):
            if (arrays := self._restore_arrays(saved, folder, part, compile) if part else {}) is None:
                self._repair_hint = FROZEN_HINT if folder == FROZEN else self._repair_hint
                return None
            state = with_overrides(state, arrays)
        return state

    def _restore_arrays(
        self, saved: SavedRun, folder: str, abstract: State, compile: Compile
    ) -> State | None:
        where = f"its frozen weights in {self.folder / FROZEN}: " if folder == FROZEN else ""

        def read(step: int) -> State:
            if folder == FROZEN and not self._has_frozen():
                raise ValueError("they are missing or half written")
            items = self._restore(folder, **restore_args(abstract))
            state = {name: items[name] for name in abstract}
            for path, array in jax.tree.leaves_with_path(state):
                if not isinstance(array, jax.Array):  # Orbax gives back what it was asked for.
                    raise ValueError(f"{name_of(path)} is missing")
            return state

        if (state := self._read_everywhere(saved.step, read, where)) is None:
            return None
        if saved.checksums is not None:
            for name, checksum in inspect_state(state, compile).checksums.items():
                if checksum != saved.checksums.get(name):
                    self._mark_damaged(saved.step, f"{where}{name} does not match its checksum")
                    return None
        return state

    def _check_types(self, saved: SavedRun, abstract: State) -> None:
        """Refuse arrays whose type the user's code has changed. Orbax's error would look like damage."""
        types = saved.types or {}
        stored = {name: kind for name, kind in types.items() if name.partition("/")[0] in abstract}
        expected = array_types(abstract)
        if name := first_mismatch(stored, expected):
            raise RequestError(
                f"The checkpoint {self.folder / str(saved.step)} does not fit: its {name} is "
                f"{stored.get(name, 'absent')}, and would now be {expected.get(name, 'absent')}.",
                hint="Your own code, its options and the tokenizer must give the same arrays as they did.",
            )

    def check_can_save(self, will_save: Callable[[int], bool]) -> None:
        """Check before training that no foreign file is where a checkpoint must go, so no steps are lost."""

        def find_obstacle() -> str | None:
            names = [*map(str, self._damaged), *self._unfinished, *self._foreign]
            obstacles = (first_foreign_file(self.folder / name) for name in names if will_save(step_of(name)))
            return next(map(str, filter(None, obstacles)), None)

        if obstacle := self._cluster.broadcast(find_obstacle):
            raise _foreign_file_error(obstacle)

    def set_damaged_aside(self) -> None:
        """Call this after restoring an earlier one. Nothing is deleted, as the read may be at fault."""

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

    def compile_save(self, state: State, compile: Compile) -> None:
        """Compile all that a save runs on the devices, for which a preemption would leave no time."""
        compile_inspection(state, compile)
        for array in jax.tree.leaves(state):  # Each replica cuts out the part that it writes.
            for part in get_replica_slices(array, 0, use_replica_parallel=True).replica_slices:
                jax.block_until_ready(part.data())
        self._cluster.wait_for_all()  # CPU collectives give a late host only seconds.
        ocp.multihost.sync_global_processes("podctl: compile the barrier")

    def lacks_frozen(self) -> bool:
        """Say whether the frozen weights are gone, as when a bucket deletes objects by their age."""
        with self._explaining_save(None):
            return not self._cluster.broadcast(self._has_frozen)

    def save_frozen(self, frozen: State) -> None:
        """Replace the run's frozen weights, and wait until they are complete. No save may be in progress."""

        def make_way() -> str | None:
            remove_frozen(self.folder)
            return _obstacle_at(self.folder / FROZEN)

        with self._explaining_save(None):
            if obstacle := self._cluster.broadcast(make_way):
                raise _foreign_file_error(obstacle)
            self._cluster.wait_for_all()  # CPU collectives give a late host only seconds.
            self._writer.save(self.folder / FROZEN, args=ocp.args.Composite(**save_args(frozen)))
            self._writer.wait_until_finished()

    def _has_frozen(self) -> bool:
        return (self.folder / FROZEN / completion_marker(str(self.folder))).exists()

    def save(self, saved: SavedRun, state: State, steps: Sequence[Event]) -> None:
        """Return once the arrays are copied from the devices. Writing goes on in the background.

        `state` lacks the arrays in `saved.frozen`. `steps` are the events since the last save.
        """
        self.wait_for_removals()
        self._record_milestones(saved.step)
        data = asdict(saved.data)
        stored = {
            "version": VERSION,
            "settings": saved.recipe.to_settings(),
            "checksums": saved.checksums,
            "data_digest": digest(data),
            "types": array_types(state) | saved.frozen,
            "code": saved.code,
            "spikes": saved.spikes,
            "schedule": saved.schedule,
            "losses": saved.losses,
            "strategy": saved.strategy,
            "frozen": saved.frozen,
            "milestones": self._milestones,
        }
        items = ocp.args.Composite(
            **save_args(state),
            data=ocp.args.JsonSave(data),
            recipe=ocp.args.JsonSave(stored | {"digest": digest(stored)}),
        )
        with self._explaining_save(saved.step):
            if obstacle := self._cluster.broadcast(lambda: self._make_way_for(saved.step)):
                raise _foreign_file_error(obstacle)
            self._saving = saved.step, steps
            self._writer.save(self.folder / str(saved.step), args=items)
        self._finishing = self._background.submit(self._finish, saved.step)

    def finished_save(self, *, wait: bool) -> int | None:
        """Return the step whose save has completed since the last call, if there is one."""
        if not (self._saving and self._finishing) or not (wait or self._finishing.done()):
            return None
        with self._explaining_save(step := self._saving[0]):
            try:
                self._finishing.result()
            finally:
                self._saving = None
        return step

    def keep_good(self, step: int | None) -> None:
        """Keep this step however old it gets, and remove the other expired ones in the background.

        A resumed run calls it before its first save, so that a lower `checkpoint.keep` makes room for that.
        """
        self._record_milestones(max(self.steps, default=0))

        def apply_retention() -> None:
            if step in self.steps:  # Its save may have failed.
                self._good = step
            if self.steps:
                self._remove_expired(self.steps[-1])

        self.remove_in_background(apply_retention)

    def remove_in_background(self, remove: Callable[[], None]) -> None:
        """Run `remove` once any save in progress has ended. The next save waits for it."""
        self._background.submit(remove)

    def wait_for_removals(self) -> None:
        self._background.submit(lambda: None).result()

    def _make_way_for(self, step: int) -> str | None:
        """Remove a half-written checkpoint of this step. Return the path of anything that still blocks it."""
        path = self.folder / str(step)
        if path.name in self._unfinished and not is_finished(path):
            remove_checkpoint(path)
        return _obstacle_at(path)

    def _read_description(self, step: int) -> SavedRun:
        # Read the recipe first and alone, since a newer format may hold other items.
        stored, path = self._restore(step, recipe=ocp.args.JsonRestore())["recipe"], self.folder / str(step)
        version, stored_digest = stored["version"], stored.pop("digest", None)
        # Try the digest with each version, since the version number may be what is damaged.
        matches = [
            number
            for number in _VERSIONS_WITH_DIGESTS
            if stored_digest == digest(stored | {"version": number})
        ]
        has_digests = version in _VERSIONS_WITH_DIGESTS
        if matches != ([version] if has_digests else []):
            raise ValueError("its recipe does not match its digest")
        if version <= VERSION and "settings" not in stored:
            raise ValueError("its recipe has no settings")
        check_version(version, VERSION, str(path), released=_RELEASED_VERSIONS)
        data = self._restore(step, data=ocp.args.JsonRestore())["data"]
        if has_digests and stored["data_digest"] != digest(data):
            raise ValueError("its data position does not match its digest")
        check_version(data["layout"], LAYOUT, f"The data position in {path}", released=READABLE_LAYOUTS)
        position, notice = migrate(data)
        recipe = stored_recipe(stored["settings"], str(path)).resolve().recipe
        optional = ("checksums", "code", "spikes", "types", "schedule", "losses", "strategy", "frozen")
        present = {name: stored[name] for name in optional if name in stored}
        return SavedRun(step, recipe, DataPosition(**position), notice=notice, **present)

    def _restore(self, folder: int | str, **items: Any) -> Any:
        return self._reader.restore(self.folder / str(folder), args=ocp.args.Composite(**items))

    def _read_everywhere(self, step: int, read: Callable[[int], T], where: str = "") -> T | None:
        """Return what `read` gives. If it fails on any process, mark the step as damaged and return None."""
        value, reason = None, None
        try:
            value = with_retries(lambda: read(step), str(self.folder), _pause_if_storage_fault)
        except Exception as error:  # Orbax raises plain Exceptions for damaged arrays.
            lacks_memory = isinstance(error, jax.errors.JaxRuntimeError) and is_out_of_device_memory(error)
            if lacks_memory or isinstance(error, FinalError | MemoryError):
                raise
            reason = summary(error.__cause__ or error)[:_MAX_REASON_CHARACTERS].rstrip(".")
            if is_transient(error):  # The retries are used up, but the checkpoint may well be sound.
                message = f"Cannot read the checkpoint {self.folder / str(step)}: {reason}."
                raise TransientError(message, hint=_OUTAGE_HINT) from error
        if reason := next(filter(None, self._cluster.gather(reason)), None):
            self._mark_damaged(step, where + reason)
            return None
        return value

    def _mark_damaged(self, step: int, reason: str) -> None:
        self._damaged[step] = reason
        self._warn(f"The checkpoint {self.folder / str(step)} is damaged, and is passed over: {reason}.")

    def _write_events(self) -> None:
        """Store the events before a save counts as done, so that no saved step's metrics can be lost."""
        if self._saving is None:  # The frozen weights have no events.
            return
        step, events = self._saving
        path = self.folder / saved_steps_name(step)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(map(encode, events)))

    def _finish(self, step: int) -> None:
        self._writer.wait_until_finished()
        self.steps = sorted({*self.steps, step})
        self._remove_expired(step)

    def _remove_expired(self, newest: int) -> None:
        old_steps = expired(self.steps, newest, self._keep, self._milestones)
        to_remove = self._unless_pinned([step for step in old_steps if step != self._good])
        # Only now is the folder certainly this run's, since a finished step makes any other launch refuse it.
        unfinished, self._unfinished = self._unfinished, []
        self.steps = sorted(set(self.steps) - set(to_remove))
        for name in [*map(str, to_remove), *unfinished] if self._cluster.is_leader else ():
            path = self.folder / name
            try:
                if not (name in unfinished and is_finished(path)):
                    remove_checkpoint(path)
            except Exception as error:  # Each storage back end has errors of its own.
                self._warn(f"Cannot remove the old checkpoint {path}: {summary(error)}.")

    def _record_milestones(self, step: int) -> None:
        if not self._knows_milestones:
            self._milestones, self._knows_milestones = self._cluster.broadcast(self._read_milestones), True
        self._milestones = with_milestones(self._milestones, self._keep_every, step)

    def _read_milestones(self) -> Milestones:
        """The newest checkpoint lists all milestones. An earlier release's has only its `keep_every`."""
        milestones: Milestones = {}
        for step in reversed(self.steps):
            try:
                stored = json.loads((self.folder / f"{step}/{RECIPE_FILE}").read_bytes())
                for every, last in stored.get("milestones", {}).items():
                    milestones = with_milestones(milestones, int(every), last)
                if "milestones" in stored:
                    break
                keep_every = stored["settings"].get("checkpoint", {}).get("keep_every")
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                keep_every = step  # It may have been a milestone, so keep it.
            milestones = with_milestones(milestones, keep_every, step)
        return milestones

    def _unless_pinned(self, steps: list[int]) -> list[int]:
        """Leave out the steps that other runs have pinned. Only the leader removes any, so it checks."""
        place = str(self.folder)
        try:
            pins = with_retries(lambda: pins_on(place), place) if steps and self._cluster.is_leader else ()
        except (UserError, OSError) as error:
            self._warn(f"No old checkpoint is removed, since other runs may need them: {summary(error)}")
            return []
        return [step for step in steps if all(pin.step != step for pin in pins)]

    @contextlib.contextmanager
    def _explaining_save(self, step: int | None) -> Iterator[None]:
        """`step` is None for the frozen weights."""
        what = "the frozen weights" if step is None else f"step {step}"
        try:
            yield
        except Exception as error:  # Each storage back end has errors of its own.
            if isinstance(error, FinalError | jax.errors.JaxRuntimeError):
                raise
            if is_disk_full(error):
                hint = self._free_space_after(step)
                raise FinalError(
                    f"Cannot save {what}: the disk of {self.folder} is full.", hint=hint
                ) from error
            message = f"Cannot save {what} to {self.folder}: {error}"
            if is_transient(error):
                raise TransientError(message, hint=_OUTAGE_HINT) from error
            raise WorkError(
                message, hint="Check the space and permissions there, then resume the run."
            ) from error

    def _free_space_after(self, step: int | None) -> str:
        """Remove what a save left on a full disk, and return advice on how to free more."""
        if step is None:
            with contextlib.suppress(OSError):
                remove_frozen(self.folder)
            return "Free some space, and resume."
        with contextlib.suppress(OSError):  # A resume needs a little room before it removes anything.
            for name in list_step_folders(self.folder)[1]:
                if step_of(name) == step:
                    remove_checkpoint(self.folder / name)
        # The disk held the expired steps and the newest, so it has room for that many plus a new save.
        keep = min(len(expired(self.steps, step, 1, self._milestones)), self._keep - 1)
        fewer = f" Or keep fewer: resume with --set checkpoint.keep={keep}" if keep else ""
        return f"Earlier checkpoints are whole. Free some space, and resume.{fewer}"


def _pause_if_storage_fault(fault: Exception) -> float | None:
    """Retry only storage faults. JAX's errors for a lost peer or a device fault merely look transient."""
    return 0 if is_transient(fault) and not isinstance(fault, jax.errors.JaxRuntimeError) else None


def _obstacle_at(path: epath.Path) -> str | None:
    return str(first_foreign_file(path) or path) if path.exists() else None


def unreadable_error(path: str, reason: str, hint: str | None = None) -> FinalError:
    return FinalError(
        f"The checkpoint {path} cannot be read: {reason}.",
        hint=hint or "Name an earlier step. If you changed the tokenizer, its size must stay the same.",
    )


def _foreign_file_error(path: str) -> FinalError:
    return FinalError(
        f"{path} lies where a checkpoint must go, and this run did not write it.",
        hint="Move it out of the run's folder, and resume.",
    )
