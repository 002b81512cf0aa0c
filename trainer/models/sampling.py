"""Continue prompts token by token, on a mesh."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.context import Rows
from trainer.models.decoder import Decoder, DecodingState
from trainer.sharding import constrain
from trainer.spec.recipe.model import Model


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float  # 0 takes the likeliest token
    top_p: float = 1.0


class _Progress(NamedTuple):
    steps: Array
    hidden: Array  # [batch, dim], of the last token
    state: DecodingState
    tokens: Array
    lengths: Array
    is_open: Array


def prefill(model: Decoder, prompts: Mapping[str, Array], max_tokens: int) -> tuple[Array, DecodingState]:
    """Read prompts that are padded on the left. Return the hidden state of each one's last token."""
    count, width = prompts["segments"].shape
    state = {
        stack.name: model.empty_state(stack, len(stack.numbers), count, width + max_tokens)
        for stack in model.stacks
    }
    rows = model.packed_rows(prompts["segments"], prompts["positions"])
    hidden, state, _ = model.run(prompts["inputs"], rows, state)
    return hidden[:, -1], state


def decode(
    model: Decoder, token: Array, place: Array, padding: Array, is_open: Array, state: DecodingState
) -> tuple[Array, DecodingState]:
    """Add one token to each row, at the same place in all of them. `padding` is [batch, 1]."""
    hidden, state, _ = model.run(
        token[:, None], later_rows(model.settings, place, padding, is_open[:, None]), state
    )
    return hidden[:, 0], state


def later_rows(model: Model, start: Array, padding: Array | int, is_real: Array) -> Rows:
    """Describe new tokens, [batch, time], that go on from `start` in rows which begin with `padding`."""
    places = jnp.broadcast_to(start + jnp.arange(is_real.shape[1]), is_real.shape)

    def spans(window: int | None) -> Array:
        earliest = places + 1 - window if window else jnp.zeros_like(places)
        return jnp.stack([jnp.maximum(earliest, padding), places], axis=-1)

    return Rows(places - padding, is_real, {window: spans(window) for window in model.windows}, start)


def sample(
    model: Decoder, prompts: Mapping[str, Array], stop_ids: Array, key: Array, rules: Sampling
) -> tuple[Array, Array]:
    """Returns the new tokens, [batch, max_tokens], and how many of them count, with the one that stopped."""
    segments = prompts["segments"]
    (rows, width), padding = segments.shape, (segments == 0).sum(axis=1, keepdims=True)

    def decode_one(now: _Progress) -> _Progress:
        logits = constrain(model.logits(now.hidden), "batch", "vocab")
        token = jnp.where(now.is_open, choose_token(logits, jax.random.fold_in(key, now.steps), rules), 0)
        hidden, state = decode(model, token, width + now.steps, padding, now.is_open, now.state)
        tokens = jnp.where(jnp.arange(rules.max_tokens) == now.steps, token[:, None], now.tokens)
        is_open = now.is_open & (token[:, None] != stop_ids).all(axis=1)
        return _Progress(now.steps + 1, hidden, state, tokens, now.lengths + now.is_open, is_open)

    hidden, state = prefill(model, prompts, rules.max_tokens)
    tokens = jnp.zeros((rows, rules.max_tokens), jnp.int32)
    start = _Progress(jnp.int32(0), hidden, state, tokens, tokens[:, 0], segments[:, -1] > 0)
    end = jax.lax.while_loop(
        lambda now: (now.steps < rules.max_tokens) & now.is_open.any(), decode_one, start
    )
    return end.tokens, end.lengths


def completed_rows(
    model: Decoder, prompts: Mapping[str, Array], stop_ids: Array, key: Array, rules: Sampling
) -> dict[str, Array]:
    """Each prompt with its completion, in the fields of a batch."""
    tokens, lengths = sample(model, prompts, stop_ids, key, rules)
    is_new = (jnp.arange(rules.max_tokens) < lengths[:, None]).astype(jnp.int32)
    inputs = jnp.concatenate([prompts["inputs"], tokens], axis=1)
    segments = jnp.concatenate([prompts["segments"], is_new], axis=1)
    return {
        "inputs": inputs,
        "targets": jnp.roll(inputs, -1, axis=1),
        "segments": segments,
        "positions": jnp.maximum(jnp.cumsum(segments, axis=1) - 1, 0),
        "trained": jnp.pad(is_new, ((0, 0), (prompts["inputs"].shape[1] - 1, 1))),
    }


def choose_token(logits: Array, key: Array, rules: Sampling) -> Array:
    if not rules.temperature:
        return logits.argmax(axis=-1)
    logits = (logits - logits.max(axis=-1, keepdims=True)) / rules.temperature
    if rules.top_p < 1:
        ordered = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(ordered)
        is_needed = jnp.cumsum(shares, axis=-1) - shares < rules.top_p
        least = jnp.where(is_needed, ordered, 0).min(axis=-1, keepdims=True)
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    return jax.random.categorical(key, logits)
