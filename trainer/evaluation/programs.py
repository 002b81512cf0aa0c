"""The programs that the devices run for an evaluation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.abstract_model import AbstractModel
from trainer.models.adapters import Weights
from trainer.models.context import Rows
from trainer.models.decoder import Decoder, DecodingState
from trainer.models.sampling import Sampling, choose_token, decode, prefill
from trainer.sharding import constrain, devices_along

Fields = Mapping[str, Array]


def trace(
    program: Callable[..., Any],
    model: AbstractModel,
    static: Sequence[Any],
    arguments: Sequence[Any],
    **options: Any,
) -> jax.stages.Traced:
    """Trace one of the programs below for the model's mesh and precision. `options` are for `jax.jit`."""
    with model.tracing():
        return jax.jit(functools.partial(program, model, *static), **options).trace(*arguments)


def spans_field(window: int | None) -> str:
    return f"spans_within_{window}" if window else "spans"


def score_rows(
    model: AbstractModel, weights: Weights, rows: Fields, most_targets: Array
) -> tuple[Array, Array]:
    """Return each target's log-probability, and whether it is the likeliest. See `packing.row_fields`.

    Logits are made for a block of targets at a time, and for none after `most_targets`.
    """
    # Gather the output matrix once, and not again for each block.
    is_tied = model.settings.tied_embeddings
    name, axes = ("embedding", ("vocab", None)) if is_tied else ("unembedding", (None, "vocab"))
    decoder = model.bind(weights | {name: constrain(weights[name].astype(model.dtype), *axes)})
    spans = {window: rows[spans_field(window)] for window in model.settings.windows}
    hidden, _, _ = decoder.run(rows["inputs"], Rows(rows["positions"], rows["is_real"] > 0, spans))
    block = 32 if len(hidden) // devices_along("batch") >= 4 else 128

    def score_block(number: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        sources, targets = (
            jax.lax.dynamic_slice_in_dim(rows[field], number * block, block, 1)
            for field in ("sources", "targets")
        )
        logits = decoder.logits(jnp.take_along_axis(hidden, sources[..., None], axis=1))
        logits = constrain(logits, "batch", None, "vocab")
        target_logits = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
        block_results = target_logits - jax.nn.logsumexp(logits, axis=-1), logits.argmax(axis=-1) == targets
        scores, is_greedy = (
            jax.lax.dynamic_update_slice_in_dim(old, new, number * block, 1)
            for old, new in zip(results, block_results, strict=True)
        )
        return scores, is_greedy

    empty = jnp.zeros(hidden.shape[:2], jnp.float32), jnp.zeros(hidden.shape[:2], bool)
    return jax.lax.fori_loop(0, -(-most_targets // block), score_block, empty)


def first_tokens(
    model: AbstractModel, sampling: Sampling, weights: Weights, prompts: Fields, seeds: Array
) -> tuple[Array, DecodingState]:
    decoder = model.bind(weights)
    hidden, state = prefill(decoder, prompts, sampling.max_tokens)
    return _chosen(decoder, hidden, seeds, jnp.int32(0), sampling), state


def next_tokens(
    model: AbstractModel,
    sampling: Sampling,
    weights: Weights,
    rows: Fields,
    prompt_width: Array,
    step: Array,
    state: DecodingState,
) -> tuple[Array, DecodingState]:
    """`rows` has each row's `token` before this one, its `padding`, its `seed` and whether it `is_open`."""
    decoder, place = model.bind(weights), prompt_width + step - 1
    hidden, state = decode(decoder, rows["token"], place, rows["padding"][:, None], rows["is_open"], state)
    return _chosen(decoder, hidden, rows["seed"], step, sampling), state


def _chosen(decoder: Decoder, hidden: Array, seeds: Array, step: Array, sampling: Sampling) -> Array:
    """Each row has its own key, so that what is drawn depends on neither the batch nor the mesh."""
    logits = constrain(decoder.logits(hidden), "batch", "vocab")
    keys = jax.vmap(lambda seed: jax.random.fold_in(jax.random.key(seed), step))(seeds)
    return jax.vmap(lambda row_logits, key: choose_token(row_logits, key, sampling))(logits, keys)
