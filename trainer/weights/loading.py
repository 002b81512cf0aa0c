"""The weights behind a `model.from`."""

import os
from collections.abc import Callable

import jax
from etils import epath

from trainer.checkpoints.checkpoint import Checkpoints, Saved
from trainer.checkpoints.integrity import array_types
from trainer.data.sources.model_files import ModelFiles
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from trainer.models.adapters import Weights, merged
from trainer.models.decoder import Variant
from trainer.models.template import Template, shardings_of
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.storage.pins import split_checkpoint
from trainer.weights.published import load_published
from trainer.weights.tensors import Tensor, list_tensors


def load_weights(
    model: Template, storage: Storage, cluster: Cluster, on_progress: Callable[[], None] = lambda: None
) -> Weights:
    """Those that the origin has, with any adapters merged. Every process must call it."""
    origin = str(model.sizes.origin)
    if origin.startswith(RUN_PREFIX):
        return _from_run(origin, model, cluster)
    files = ModelFiles(origin, storage)
    listed = cluster.broadcast(lambda: list_tensors(files))
    return load_published(files, {name: Tensor(*facts) for name, facts in listed.items()}, model, on_progress)


def check_same_tokenizer(origin: str, tokenizer: Tokenizer, storage: Storage, cluster: Cluster) -> None:
    """A reward model is given the policy's ids. The files may differ, as after an export."""
    name = open_checkpoint(origin, cluster)[1].recipe.tokenizer if origin.startswith(RUN_PREFIX) else origin
    pair = tokenizer, load_tokenizer(name, storage)
    ours, theirs = ((each.vocab_size, each.text_with_special(range(0, each.vocab_size, 7))) for each in pair)
    if ours != theirs:
        raise RequestError(
            f"The reward model has another tokenizer, {name}.",
            hint="Train it from the same model as the policy, or score the text in an rl.reward_function.",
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


def _from_run(origin: str, model: Template, cluster: Cluster) -> Weights:
    checkpoints, saved = open_checkpoint(origin, cluster)
    recipe = saved.recipe
    sizes = recipe.model
    if sizes.layer:  # Only the file that the present recipe names is here. The restore checks that it fits.
        sizes = sizes.model_copy(update={"layer": model.sizes.layer})
    theirs = Template(sizes, model.vocab_size, Variant.of(recipe), "float32", model.mesh, model.storage)
    held, places = (array_types(merged(each.abstract, None)["layers"]) for each in (theirs, model))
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
    return {name: weights[name] for name in sorted(names)}
