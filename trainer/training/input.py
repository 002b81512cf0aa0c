"""Open a run's input from the start, from its checkpoint's position, or from that of a branch's parent."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.checkpoints.checkpoint import SavedRun
from trainer.data.sources.catalog import Catalog, build_catalog
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import Positions
from trainer.data.stream.branching import MixChange, branch_catalog
from trainer.data.stream.pipeline import Pipeline
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import UserError, summary
from trainer.spec.faults import is_transient
from trainer.spec.recipe.resuming import with_settled_models
from trainer.spec.recipe.schema import Recipe
from trainer.tasks.registry import pipeline_for


def open_pipeline(
    recipe: Recipe,
    staged_root: str | None,
    saved: SavedRun | None,
    cluster: Cluster,
    note: Callable[[str], None],
    *,
    is_branch: bool = False,
) -> Pipeline:
    """The leader pins the files and the tokenizer's revision, so that every worker reads the same."""
    recipe = with_settled_models(saved.recipe, recipe) if saved else recipe
    # Broadcast the leader's copy of the built-in text, because it differs between releases of Python.
    uses_builtin = recipe.data.uses_builtin or (saved and saved.recipe.data.uses_builtin)
    storage = Storage(staged_root, cluster.broadcast(python_docs).encode() if uses_builtin else b"")

    def list_files() -> Catalog:
        if saved and is_branch:
            return branch_catalog(recipe.stream, storage, saved.recipe.data, saved.data.catalog, note)
        return build_catalog(recipe.stream, storage, saved.data.catalog if saved else None, note)

    catalog = cluster.broadcast(list_files)
    revision = saved.data.tokenizer_revision if saved else None
    conventions = saved.data.conventions if saved else DEFAULT_CONVENTIONS
    load = functools.partial(
        load_tokenizer,
        recipe.tokenizer,
        storage,
        chat_template=recipe.chat_template,
        template_variables=recipe.chat_template_kwargs,
        conventions=conventions,
    )
    leader_tokenizer = load(revision) if cluster.is_leader else None
    revision = cluster.broadcast(lambda: leader_tokenizer.revision if leader_tokenizer else None)
    tokenizer = leader_tokenizer or load(revision)
    pipeline = pipeline_for(recipe.stream, catalog, tokenizer, storage, conventions)
    return replace(pipeline, shuffle_keys=saved.data.shuffle_keys) if saved and not is_branch else pipeline


def branch_input(
    pipeline: Pipeline, parent: SavedRun, lanes: Sequence[int], cluster: Cluster, note: Callable[[str], None]
) -> tuple[Pipeline, Positions]:
    data = parent.data
    keys = data.shuffle_keys
    before = replace(pipeline, spec=parent.recipe.stream, catalog=data.catalog, shuffle_keys=keys)
    change = MixChange(before, pipeline)
    change.check_held_out()
    if change.is_same_mix:
        return replace(pipeline, shuffle_keys=keys), data.lanes
    for line in change.notes():
        note(line)
    replayed, problem = None, None
    try:
        replayed = change.replay(lanes, data.lanes)
    except (UserError, OSError) as error:
        if is_transient(error):  # A restart will find the exact place.
            raise
        problem = summary(error)
    if problem := next(filter(None, cluster.gather(problem)), None):
        replayed = None
        note(
            "warning: The branch may repeat up to 128 of its parent's rows for each data stream "
            f"(data.lanes), because the parent's data cannot be read: {problem}"
        )
    return replace(pipeline, shuffle_keys=change.shuffle_keys), change.positions(lanes, data.lanes, replayed)
