"""The weights behind a `model.from`."""

import contextlib
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from etils import epath

from trainer.checkpoints.checkpoint import Checkpoints, Saved
from trainer.checkpoints.integrity import array_types
from trainer.data.sources.model_files import ModelFiles
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from trainer.models.abstract_model import AbstractModel, shardings_of
from trainer.models.adapters import Weights, merged
from trainer.models.decoder import Variant
from trainer.models.stacks import only_stacks
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.sources.files import TOKENIZER_FILES
from trainer.spec.storage.pins import split_checkpoint
from trainer.weights.folder import PublishedModel
from trainer.weights.published import load_published
from trainer.weights.vocabulary import Trains, rows_needed


def load_weights(
    model: AbstractModel, storage: Storage, cluster: Cluster, on_progress: Callable[[], None] = lambda: None
) -> Weights:
    """Those that the origin has, with any adapters merged. Every process must call it."""
    origin = str(model.settings.origin)
    if origin.startswith(RUN_PREFIX):
        return _from_run(origin, model, cluster)
    published = PublishedModel(model.settings, storage, cluster, on_progress)
    return load_published(published, model)


def settled_model(
    settings: Model,
    tokenizer: Tokenizer,
    storage: Storage,
    cluster: Cluster,
    on_progress: Callable[[], None] = lambda: None,
    trains: Trains = "nothing",
) -> Model:
    """Settle `vocab_size` and `tied_embeddings`, which only the weights and the tokenizer can tell."""
    origin, rows = settings.origin, settings.vocab_size or tokenizer.vocab_size
    if not origin:
        held, is_tied = rows, settings.tied_embeddings
    elif origin.startswith(RUN_PREFIX):
        theirs = open_checkpoint(origin, cluster)[1]
        held, is_tied = _rows_of(theirs, storage) or rows, theirs.recipe.model.tied_embeddings
    else:
        published = PublishedModel(settings, storage, cluster, on_progress)
        held, is_tied = published.rows or rows, settings.tied_embeddings and not published.has_own_head()
        # Only an adapter may have resized the embedding that the config describes.
        if held != rows and not settings.base and not held < rows == tokenizer.vocab_size:
            raise RequestError(
                f"The embedding of {origin} has {held} rows, and its config says {rows}.",
                hint="Check that the files are all of one model.",
            )
    rows = rows_needed(held, tokenizer, origin, trains)
    return settings.model_copy(update={"vocab_size": rows, "tied_embeddings": is_tied})


def _rows_of(saved: Saved, storage: Storage) -> int | None:
    """Before version 11 a checkpoint left the size to its tokenizer, which may be out of reach."""
    recipe, revision = saved.recipe, saved.data.tokenizer_revision
    with contextlib.suppress(RequestError):
        return recipe.model.vocab_size or load_tokenizer(recipe.tokenizer, storage, revision).vocab_size
    return None


def check_same_tokenizer(
    key: str, settings: Model, tokenizer: Tokenizer, storage: Storage, cluster: Cluster
) -> None:
    """A frozen model gets the trained model's ids. The tokenizers' files may differ, as after an export."""
    name = str(settings.origin)
    if name.startswith(RUN_PREFIX):
        name = open_checkpoint(name, cluster)[1].recipe.tokenizer
    elif settings.base and not any(map(ModelFiles(name, storage).size, TOKENIZER_FILES)):
        name = settings.base
    ours, theirs = (
        [each.special_tokens.get(token) or each.piece_of(token) for token in range(each.vocab_size)]
        for each in (tokenizer, load_tokenizer(name, storage))
    )
    if ours != theirs:
        raise RequestError(
            f"{key} has another tokenizer, {name}.",
            hint="Use one that starts from the same model, or score the text in an rl.reward_function.",
        )


def open_checkpoint(origin: str, cluster: Cluster) -> tuple[Checkpoints, Saved]:
    """Where `origin` names no step, the newest."""
    path = os.path.expanduser(origin.removeprefix(RUN_PREFIX))
    folder, step = split_checkpoint(path)
    checkpoints = Checkpoints(epath.Path(folder), keep=1, cluster=cluster, warn=lambda _: None)
    step = max(checkpoints.steps, default=0) if step is None else step
    if step not in checkpoints.steps:
        steps = ", ".join(map(str, checkpoints.steps))
        raise RequestError(
            f"There is no checkpoint {path}.",
            hint=f"The saved steps are {steps}." if steps else "That folder must be reachable from here.",
        )
    return checkpoints, checkpoints.exactly(step)


def _from_run(origin: str, model: AbstractModel, cluster: Cluster) -> Weights:
    checkpoints, saved = open_checkpoint(origin, cluster)
    recipe = saved.recipe
    settings = recipe.model
    if (
        settings.layer
    ):  # Only the file that the present recipe names is here. The restore checks that it fits.
        settings = settings.model_copy(update={"layer": model.settings.layer})
    rows = _rows_of(saved, model.storage) or model.vocab_size
    theirs = AbstractModel(settings, rows, Variant.of(recipe), "float32", model.mesh, model.storage)
    held, places = (array_types(only_stacks(merged(each.abstract, None))) for each in (theirs, model))
    if homeless := [name for name in held if held[name] != places.get(name)]:
        raise RequestError(
            f"model.layer has no place for {homeless[0]} of {origin}, which is {held[homeless[0]]}.",
            hint="A layer may add weights, and must keep those that are there under their names.",
        )
    weights = checkpoints.restore_weights(saved, theirs.abstract)
    # A value head is no reward, and so goes on only in the same task.
    names = model.abstract.keys() & weights.keys() - (
        {"head"} if theirs.variant.generates != model.variant.generates else set()
    )
    if recipe.lora:
        shardings = shardings_of(merged(theirs.abstract, None))
        weights = jax.jit(lambda tree: merged(tree, recipe.lora), out_shardings=shardings)(weights)
    for axis, name in enumerate(("embedding", "unembedding")):
        if rows < model.vocab_size and name in names:
            wanted = model.abstract[name]
            grow = functools.partial(
                _grown, axis=axis, old=rows, new=model.vocab_size, padded=wanted.shape[axis]
            )
            weights[name] = jax.jit(grow, out_shardings=wanted.sharding)(weights[name])
    return {name: weights[name] for name in sorted(names)}


def _grown(table: jax.Array, axis: int, old: int, new: int, padded: int) -> jax.Array:
    """The new tokens get the mean of the old ones, and the padding after them is zero."""
    kept = jnp.moveaxis(table, axis, 0)[:old]
    added = jnp.where(jnp.arange(old, padded)[:, None] < new, kept.mean(axis=0), 0)
    return jnp.moveaxis(jnp.concatenate([kept, added]), 0, axis)
