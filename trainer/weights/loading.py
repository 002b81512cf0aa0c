"""Load the weights that `model.from` names: a published model, or a run's checkpoint."""

import contextlib
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from trainer.checkpoints.checkpoint import Checkpoints, SavedRun
from trainer.data.sources.model_files import ModelFiles
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from trainer.models.abstract_model import AbstractModel
from trainer.models.adapters import Weights, is_adapter, merged, with_adapter, with_overrides
from trainer.models.decoder import Variant
from trainer.models.stacks import is_stack
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.sources.files import TOKENIZER_FILES
from trainer.spec.storage.pins import split_checkpoint
from trainer.weights.folder import PublishedModel
from trainer.weights.published import Rounding, load_published
from trainer.weights.vocabulary import Trains, rows_needed


def load_weights(
    model: AbstractModel,
    storage: Storage,
    cluster: Cluster,
    on_progress: Callable[[], None] = lambda: None,
    rounding: Rounding | None = None,
) -> Weights:
    """Load the weights that the origin has, with any adapters merged. Every process must call this."""
    origin, rounding = str(model.settings.origin), rounding or Rounding()
    if origin.startswith(RUN_PREFIX):
        return _from_run(origin, model, cluster, on_progress, rounding)
    return load_published(PublishedModel(model.settings, storage, cluster, on_progress), model, rounding)


def settled_model(
    settings: Model,
    tokenizer: Tokenizer,
    storage: Storage,
    cluster: Cluster,
    on_progress: Callable[[], None] = lambda: None,
    trains: Trains = "nothing",
) -> Model:
    """Fill in `vocab_size` and `tied_embeddings`, which depend on the weights and the tokenizer."""
    origin, rows = settings.origin, settings.vocab_size or tokenizer.vocab_size
    if not origin:
        stored_rows, is_tied = rows, settings.tied_embeddings
    elif origin.startswith(RUN_PREFIX):
        saved = open_checkpoint(origin, cluster)[1]
        stored_rows = _rows_of(saved, storage) or rows
        is_tied = saved.recipe.model.tied_embeddings
    else:
        published = PublishedModel(settings, storage, cluster, on_progress)
        stored_rows = published.rows or rows
        is_tied = settings.tied_embeddings and not published.has_own_head()
        # Only an adapter may have resized the embedding that the config describes.
        if stored_rows != rows and not settings.base and not stored_rows < rows == tokenizer.vocab_size:
            raise RequestError(
                f"The embedding of {origin} has {stored_rows} rows, and its config says {rows}.",
                hint="Check that the files are all of one model.",
            )
    rows = rows_needed(stored_rows, tokenizer, origin, trains)
    return settings.model_copy(update={"vocab_size": rows, "tied_embeddings": is_tied})


def _rows_of(saved: SavedRun, storage: Storage) -> int | None:
    """Return the vocabulary's size, or None. Before version 11 it needs the tokenizer, which may be gone."""
    recipe, revision = saved.recipe, saved.data.tokenizer_revision
    with contextlib.suppress(RequestError):
        return recipe.model.vocab_size or load_tokenizer(recipe.tokenizer, storage, revision).vocab_size
    return None


def check_same_tokenizer(
    key: str, settings: Model, tokenizer: Tokenizer, storage: Storage, cluster: Cluster
) -> None:
    """Compare the tokens and not the files, which an export changes. A frozen model gets the same ids."""
    name = str(settings.origin)
    if name.startswith(RUN_PREFIX):
        name = open_checkpoint(name, cluster)[1].recipe.tokenizer
    elif settings.base and not any(map(ModelFiles(name, storage).size, TOKENIZER_FILES)):
        name = settings.base
    ours, theirs = (
        [vocab.special_tokens.get(token) or vocab.piece_of(token) for token in range(vocab.vocab_size)]
        for vocab in (tokenizer, load_tokenizer(name, storage))
    )
    if ours != theirs:
        raise RequestError(
            f"{key} has another tokenizer, {name}.",
            hint="Use one that starts from the same model, or score the text in an rl.reward_function.",
        )


def open_checkpoint(origin: str, cluster: Cluster) -> tuple[Checkpoints, SavedRun]:
    """Open the step that `origin` names, or else the newest."""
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


def _from_run(
    origin: str, model: AbstractModel, cluster: Cluster, on_progress: Callable[[], None], rounding: Rounding
) -> Weights:
    checkpoints, saved = open_checkpoint(origin, cluster)
    recipe = saved.recipe
    settings = recipe.model
    if settings.layer:  # Only the current recipe's file is available. The restore checks that it fits.
        settings = settings.model_copy(update={"layer": model.settings.layer})
    rows = _rows_of(saved, model.storage) or model.vocab_size
    source = AbstractModel(settings, rows, Variant.of(recipe), "float32", model.mesh, model.storage)
    if [stack.numbers for stack in source.stacks] != [stack.numbers for stack in model.stacks]:
        raise RequestError(
            f"model.layer_every differs from that of {origin}, whose layers are stored by their kind.",
            hint="Keep its value. To make a hybrid of a built-in model, start from that run's export.",
        )
    stored, expected = (flatten_dict(merged(tree.abstract, None)) for tree in (source, model))
    for path, leaf in stored.items():
        if is_stack(path[0]) and (path not in expected or expected[path].shape != leaf.shape):
            raise RequestError(
                f"model.layer has no place for {'/'.join(map(str, path))} of {origin}, which is "
                f"{leaf.dtype}{list(leaf.shape)}.",
                hint="A layer may add weights, and must keep those that are there under their names.",
            )
    if source.variant.generates != model.variant.generates:
        expected.pop(("head",), None)  # A value head and a reward head cannot replace each other.

    def convert(restored: Weights) -> Weights:
        weights = flatten_dict(merged(restored, recipe.lora))
        for axis, path in enumerate([("embedding",), ("unembedding",)]):
            if rows < model.vocab_size and path in weights:
                padded = expected[path].shape[axis]
                weights[path] = _grown(weights[path], axis, rows, model.vocab_size, padded)
        return unflatten_dict({path: weight.astype(expected[path].dtype) for path, weight in weights.items()})

    # A weight that is held in bfloat16 is read by itself, so that only one at a time is in float32.
    paths = sorted((path for path in stored if path in expected), key=lambda path: -stored[path].size)
    narrow = [path for path in paths if expected[path].dtype != jnp.float32]
    loaded: Weights = {}
    for group in [*([path] for path in narrow), [path for path in paths if path not in narrow]]:
        names = {"/".join(map(str, ("weights", *part))) for path in group for part in with_adapter(path)}
        weights = checkpoints.restore_exactly(saved, {"weights": source.abstract}, only=names)["weights"]
        if group[0] in narrow and not rounding.has_happened:
            has_adapter = any(map(is_adapter, flatten_dict(weights)))
            rounding.has_happened = has_adapter or bool(_exceeds_bfloat16(*jax.tree.leaves(weights)))
        if group[0] in narrow or recipe.lora or rows < model.vocab_size:
            shardings = unflatten_dict({path: expected[path].sharding for path in group})
            weights = jax.jit(convert, out_shardings=shardings)(weights)
        loaded = with_overrides(loaded, weights)
        on_progress()
    return loaded


@jax.jit
def _exceeds_bfloat16(weight: jax.Array) -> jax.Array:
    """Look at the bits that bfloat16 lacks, since XLA may drop a conversion there and back."""
    return (jax.lax.bitcast_convert_type(weight, jnp.uint32) << 16).any()


def _grown(table: jax.Array, axis: int, old: int, new: int, padded: int) -> jax.Array:
    """The new tokens get the mean of the old ones, and the padding after them is zero."""
    kept = jnp.moveaxis(table, axis, 0)[:old]
    added = jnp.where(jnp.arange(old, padded)[:, None] < new, kept.mean(axis=0), 0)
    return jnp.moveaxis(jnp.concatenate([kept, added]), 0, axis)
