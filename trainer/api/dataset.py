"""A recipe's input as a Grain data set, for a program with its own loop."""

import contextlib
import glob
import json
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grain
import jax
from jax.sharding import Sharding

from trainer.checkpoints.checkpoint import DataPosition, SavedRun
from trainer.checkpoints.integrity import digest
from trainer.data.sources.conventions import LAYOUT
from trainer.data.stream.batch import HostBatch, Positions, lane_totals
from trainer.data.stream.checks import check_kept, survey
from trainer.data.stream.mixing import epochs_of
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.prefetch import Prefetcher
from trainer.runtime.buckets import configure_buckets
from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
from trainer.spec.errors import RequestError, UserError
from trainer.spec.recipe.loader import read_recipe, stored_recipe
from trainer.spec.recipe.resuming import check_same_input
from trainer.spec.recipe.schema import Recipe
from trainer.spec.stored import check_version
from trainer.training.input import open_pipeline
from trainer.training.placement import BatchPlacement, lanes_for

VERSION = 1  # of an iterator's state


def join_pod() -> None:
    """Call `jax.distributed.initialize` with the variables that `podctl launch` sets.

    Outside a pod, the process runs alone. You may make that call yourself instead.
    """
    Cluster(Membership.from_environment())
    keep_programs_identical(jax.default_backend())


def open_dataset(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    sharding: Sharding | None = None,
    overrides: Sequence[str] = (),
) -> grain.IterDataset:
    """Return the batches that the trainer would get. Every process must call this, after `join_pod`.

    `recipe` is a file or a dict, and needs no `model`. `overrides` are `KEY=VALUE` texts, as for `--set`. Of
    `train`, only `batch_size` and `seed` count. `data.held_out` is kept out of the batches, and is not
    served.

    A batch is a dict of int32 arrays of the shape `[rows, sequence_length]`: `inputs`, `targets`, `segments`
    (which numbers a row's documents, with 0 for padding) and `positions`. A post-training `task` adds
    `trained`, which marks the targets that count, and has rows of its own length.

    With a `sharding`, these are global JAX arrays, and each host reads only its devices' rows. Without one,
    they are NumPy arrays of this process's equal share. Finite data ends at the same step on every host.
    """
    configure_buckets(for_orbax=True)
    with _showing_hints():
        if isinstance(recipe, Mapping):
            draft = stored_recipe(json.loads(json.dumps(recipe, default=os.fspath)), "the recipe", overrides)
        else:
            draft = read_recipe(Path(recipe), overrides)
        if not draft.raw_value("model"):
            draft = draft.with_overrides(["model.preset=llama-tiny"])  # The schema needs one.
        return _Dataset(draft.resolve([jax.default_backend()]).recipe, sharding)


@contextlib.contextmanager
def _showing_hints() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if error.hint:
            error.add_note(error.hint)
        raise


def _with_relative_paths(settings: Any) -> Any:
    """Make paths in the current folder relative, since each worker has its copy of the code elsewhere."""
    if isinstance(settings, dict):
        return {key: _with_relative_paths(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return list(map(_with_relative_paths, settings))
    for folder in (os.getcwd(), glob.escape(os.getcwd())) if isinstance(settings, str) else ():
        if settings.startswith(f"{folder}/"):
            return f".{settings.removeprefix(folder)}"
    return settings


class _Dataset(grain.IterDataset):
    def __init__(self, recipe: Recipe, sharding: Sharding | None) -> None:
        super().__init__()
        self.recipe = recipe
        self.settings = _with_relative_paths(recipe.to_settings())
        self.cluster = Cluster.for_user_program()
        self._portable = Recipe.model_validate(self.settings | {"tokenizer": recipe.tokenizer})
        rows, count = recipe.train.batch_size, jax.process_count()
        if sharding is None and rows % count:
            raise RequestError(f"train.batch_size ({rows}) is not a multiple of the {count} processes.")
        self._rows = slice(rows // count * jax.process_index(), rows // count * (jax.process_index() + 1))
        self._placement = None if sharding is None else BatchPlacement(recipe, sharding)
        self.lanes = self._placement.lanes if self._placement else lanes_for([self._rows], rows, recipe.lanes)
        self._pipelines: dict[str, Pipeline] = {}  # by the digest of their pins
        listing = self.cluster.broadcast(self._list_files)
        if "error" in listing:
            raise RequestError(listing["error"], hint=listing["hint"])
        self.name, self.pipeline = listing["name"], self.pinned_as(listing["pins"])

    def __iter__(self) -> "_Iterator":
        return _Iterator(self)

    def pinned_as(self, pins: dict[str, Any]) -> Pipeline:
        """Open the pipeline with these files and this tokenizer revision, without contacting other hosts."""
        if (key := digest(pins)) not in self._pipelines:
            saved = SavedRun(0, self._portable, DataPosition(lanes={}, **pins))
            self._pipelines[key] = open_pipeline(self._portable, None, saved, Cluster(Membership()), _say)
        return self._pipelines[key]

    def _list_files(self) -> dict[str, Any]:
        """This runs on the leader. It returns any error for all hosts to raise, since they wait for it."""
        try:
            pipeline = open_pipeline(self._portable, None, None, Cluster(Membership()), _say)
            for note in survey(pipeline):
                _say(note)
        except UserError as error:
            return {"error": error.message, "hint": error.hint}
        pins = _pins_of(pipeline)
        self._pipelines[digest(pins)] = pipeline
        return {"name": os.urandom(8).hex(), "pins": pins}

    def arrays_of(self, batch: HostBatch) -> dict[str, Any]:
        if self._placement:
            return self._placement.place(batch)
        first = self.lanes[0] * self.recipe.train.batch_size // self.recipe.lanes
        return {
            name: rows[self._rows.start - first : self._rows.stop - first]
            for name, rows in batch.fields.items()
        }


def _say(note: str) -> None:
    print(note, file=sys.stderr)


def _pins_of(pipeline: Pipeline) -> dict[str, Any]:
    return {
        "catalog": pipeline.catalog,
        "tokenizer_revision": pipeline.tokenizer.revision,
        "layout": LAYOUT,
    }


class _Iterator(grain.DatasetIterator):
    """Its state has only this host's lanes, since Grain asks for it at any time and on any thread."""

    _step: int

    def __init__(self, dataset: _Dataset) -> None:
        super().__init__()
        self._dataset = dataset
        self._batches: Prefetcher | None = None
        self._go_to(dataset.pipeline, 0, {})

    def __next__(self) -> dict[str, Any]:
        self._assert_not_closed()
        with _showing_hints():
            batch = next(self._reader())
            if not self._step:
                self._check_kept(batch)
        data = self._pipeline.spec.data
        can_end = any(epochs_of(source, data) for source in data.sources)
        if can_end and not self._on_any_host(str(self._step), not batch.is_empty):
            self._stop_reading()
            raise StopIteration
        self._step, self._positions = self._step + 1, batch.positions
        return self._dataset.arrays_of(batch)

    def get_state(self) -> dict[str, Any]:
        known = {"version": VERSION, "settings": self._dataset.settings, "pins": _pins_of(self._pipeline)}
        return known | {"step": self._step, "lanes": self._positions}

    def set_state(self, state: dict[str, Any]) -> None:
        dataset = self._dataset
        with _showing_hints():
            check_version(state["version"], VERSION, "This input's state", error=RequestError)
            check_same_input(
                stored_recipe(state["settings"], "the saved state").resolve().recipe, dataset.recipe
            )
            lanes = map(str, dataset.lanes if state["step"] else ())
            positions = {lane: state["lanes"].get(lane) for lane in lanes}
            if not all(position and position["step"] == state["step"] for position in positions.values()):
                raise RequestError(
                    f"This state lacks step {state['step']} of some of the data streams (data.lanes) "
                    "that this host reads.",
                    hint="Use DatasetSave, at the same step on every host, and DatasetRestore.",
                )
            self._go_to(dataset.pinned_as(state["pins"]), state["step"], positions)

    def start_prefetch(self) -> None:
        self._reader()

    def close(self) -> None:
        self._stop_reading()
        super().close()

    def _go_to(self, pipeline: Pipeline, step: int, positions: Positions) -> None:
        self._stop_reading()
        self._pipeline, self._step, self._positions = pipeline, step, positions
        self._topic = digest([self._dataset.name, _pins_of(pipeline)])[:16]

    def _reader(self) -> Prefetcher:
        if self._batches is None:
            workers = self._pipeline.spec.data.workers or 0
            self._batches = Prefetcher(self._pipeline, self._dataset.lanes, self._positions or None, workers)
            self._close_reader = weakref.finalize(self, self._batches.close)  # also at exit
        return self._batches

    def _stop_reading(self) -> None:
        if self._batches:
            self._close_reader()
        self._batches = None

    def _on_any_host(self, key: str, flag: bool) -> bool:
        return self._dataset.cluster.has_any(f"{self._topic}/{key}", flag)

    def _check_kept(self, first: HostBatch) -> None:
        tallies = lane_totals([first.tallies])
        for index, tally in enumerate(tallies):
            tally["documents"] = self._on_any_host(f"source-{index}", bool(tally.get("documents")))
        check_kept(self._pipeline, tallies)
