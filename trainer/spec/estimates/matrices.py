"""The matrices of a layer and of the loss, and how often a step multiplies by them."""

from typing import NamedTuple

from trainer.spec.estimates.workload import ModelSize, StepWork, Workload
from trainer.spec.parallelism.mesh import padded_vocabulary, vocabulary_chunk
from trainer.spec.parallelism.remat import KEPT
from trainer.spec.recipe.model import Model


class Matrix(NamedTuple):
    name: str
    width: int  # Its other side is `model.dim`.
    is_routed: bool = False
    copies: int = 1  # Each routed expert has one.


def layer_matrices(size: ModelSize) -> list[Matrix]:
    model = size.model
    widths = dict.fromkeys(("query", "output"), model.heads * model.head_dim)
    widths |= dict.fromkeys(("key", "value"), model.kv_heads * model.head_dim)
    widths |= dict.fromkeys(("gate", "up", "down"), size.weights.feed_forward // (3 * model.dim))
    widths["router"] = model.experts or 0
    routed = [
        Matrix(name, model.ffn_dim, True, model.experts) for name in ("gate", "up", "down") if model.experts
    ]
    return [Matrix(name, width) for name, width in widths.items() if width] + routed


def is_recomputed(model: Model, name: str) -> bool:
    """Say whether the backward pass repeats the product with the matrix of this name."""
    if ("dispatched" if name == "router" else name) in KEPT[model.remat]:
        return False
    # No gradient needs the result of a product that ends the layer, unless a norm follows.
    ends_layer = name == "down" or (name == "output" and model.parallel_block)
    return model.has_post_norms or not ends_layer


def held_vocabulary(work: Workload, size: ModelSize) -> int:
    """Return the entries of the vocabulary that one device of the tensor axis looks up and scores."""
    return padded_vocabulary(size.vocab_size) // work.mesh["tensor"]


def scored_vocabulary(work: Workload, size: ModelSize) -> int:
    """Return how many logits one device computes for a token, including the padding of the last chunk."""
    held = held_vocabulary(work, size)
    chunk = vocabulary_chunk(held, size.model.dim)
    return -(-held // chunk) * chunk if size.has_unembedding else 0


def updates(work: StepWork) -> int:
    """Return how many times a step trains on its batch."""
    return work.recipe.rl.updates if work.recipe.has_rollouts else 1


def scoring_models(work: StepWork) -> list[ModelSize]:
    """List the models that score each microbatch without gradients. A policy scores what it has sampled."""
    return [*work.frozen_sizes.values(), *([work.size] if work.recipe.has_rollouts else [])]
