"""Checks that worker 0 makes before a run starts, since only a worker is sure to reach the run's files.

A launch waits for these, so each imports its own libraries. Most need neither JAX nor the recipe's schema.
"""

import functools
import math
import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

from trainer.spec import operations
from trainer.spec.errors import RequestError, UserError, summary
from trainer.spec.operations import Context, Settings, implements
from trainer.spec.sources.files import is_url
from trainer.spec.storage.checkpoint_files import complete_steps, completion_marker
from trainer.spec.storage.claim import name_taken_error, owner_of
from trainer.spec.storage.pins import Pin
from trainer.spec.storage.record_folder import EXPORT
from trainer.spec.storage.store import open_store

if TYPE_CHECKING:
    from trainer.data.stream.pipeline import Pipeline

_MAX_SECONDS = 180
_MAX_BYTES_FOR_A_BATCH = 32 << 20


@implements(operations.newest_checkpoint)
def newest_checkpoint(context: Context, place: str) -> tuple[int | None, str | None]:
    store, proof = open_store(os.path.expanduser(place)), completion_marker(place)
    complete = (step for step in reversed(store.steps()) if store.read(f"{step}/{proof}") is not None)
    return next(complete, None), owner_of(store)


@implements(operations.add_pin)
def add_pin(context: Context, pin: tuple[str, int | None, str]) -> tuple[list[int], str | None]:
    """The steps are listed after the pin is written, so one that is listed will stay."""
    pin = Pin(*pin)
    problem, place = None, os.path.expanduser(pin.place)
    try:
        pin.write()
    except (UserError, OSError) as error:  # Somebody else's run may be read-only.
        problem = summary(error)
    steps = complete_steps(open_store(place), place)
    if not problem and pin.step not in (None, *steps):
        pin.remove()
    return steps, problem


@implements(operations.remove_pin)
def remove_pin(context: Context, pin: tuple[str, int | None, str]) -> None:
    Pin(*pin).remove()


@implements(operations.check_launch)
def check_launch(
    context: Context,
    checks: list[str],
    recipe: Settings,
    place: str,
    mesh: Mapping[str, int],
    has_saved: bool,
) -> None:
    signal.alarm(_MAX_SECONDS)
    checker = _Checks(recipe, place, context.files_root, mesh, has_saved)
    for name in checks:
        getattr(checker, name)()


class _Checks:
    def __init__(
        self, settings: Settings, place: str, files_root: str | None, mesh: Mapping[str, int], has_saved: bool
    ) -> None:
        from trainer.spec.recipe.schema import Recipe

        self._recipe = Recipe.model_validate(settings)
        self._place, self._files_root = os.path.expanduser(place), files_root
        self._mesh, self._has_saved = dict(mesh), has_saved
        self._checkpoint = self._place if self._has_saved else self._recipe.checkpoint.branch_from
        self._has_new_data = not self._checkpoint

    @functools.cached_property
    def _pipeline(self) -> "Pipeline":
        from trainer.runtime.buckets import configure_buckets

        configure_buckets(for_orbax=bool(self._checkpoint))
        if not self._checkpoint:
            from trainer.operations.data import open_pipeline as open_new_pipeline

            return open_new_pipeline(self._recipe, self._files_root)[0]
        from trainer.runtime.cluster import Cluster, Membership
        from trainer.training.input import open_pipeline
        from trainer.weights.loading import open_checkpoint

        cluster, is_branch = Cluster(Membership()), not self._has_saved
        saved = open_checkpoint(self._checkpoint, cluster)[1]
        self._has_new_data = is_branch and saved.recipe.data != self._recipe.data
        return open_pipeline(self._recipe, self._files_root, saved, cluster, print, is_branch=is_branch)

    def folder(self) -> None:
        if complete_steps(open_store(self._place), self._place):
            raise name_taken_error(self._place)

    def export(self) -> None:
        from trainer.spec.recipe.hf_config import CONFIG

        destination = self._recipe.export
        out = os.path.expanduser(destination) if isinstance(destination, str) else f"{self._place}/{EXPORT}"
        if open_store(out).read(CONFIG) is not None:
            raise RequestError(
                f"export: {out} already holds a model.", hint="Name a new one: --set export=DIR"
            )

    def data(self) -> None:
        from trainer.data.stream.batch import lane_totals
        from trainer.data.stream.checks import check_kept, survey

        pipeline = self._pipeline
        if self._has_new_data:
            survey(pipeline)
        # The first batch reveals a source that keeps no records. Large data is too slow for one host.
        files = [file for corpus in pipeline.training_corpora().values() for file in corpus.files]
        is_small = (
            sum(math.inf if is_url(file.path) else file.size for file in files) <= _MAX_BYTES_FOR_A_BATCH
        )
        if is_small and not self._checkpoint:
            first = next(pipeline.training_batches(range(self._recipe.lanes)))
            check_kept(pipeline, lane_totals([first.tallies]))

    def reward(self) -> None:
        from trainer.data.sources.storage import Storage
        from trainer.data.stream.user_function import UserFunction

        UserFunction(str(self._recipe.reward_function), "reward function", Storage(self._files_root))

    def code(self) -> None:
        """The step is traced for a mesh of the pod's shape, on which the user's code may depend."""
        recipe, pipeline = self._recipe, self._pipeline
        import jax

        from trainer.models.decodable import check_decodable
        from trainer.sharding import build_mesh
        from trainer.training.step import StepFunctions

        mesh = build_mesh(self._mesh, jax.devices())
        functions = StepFunctions(recipe, pipeline.vocab_size, mesh, storage=pipeline.storage)
        functions.check_own_code()
        if recipe.has_rollouts or recipe.eval:
            check_decodable(functions.model)

    def tasks(self) -> None:
        from trainer.evaluation.tasks import Tasks

        assert self._recipe.eval
        Tasks(self._recipe.eval, self._pipeline.tokenizer, self._pipeline.storage)
