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


class _LoopState(NamedTuple):
    steps: Array
    hidden: Array  # [batch, dim]: the last token's hidden state
    state: DecodingState
    tokens: Array
    lengths: Array
    is_open: Array  # [batch]: false once a row has produced a stop token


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
    rows = later_rows(model.settings, place, padding, is_open[:, None])
    hidden, state, _ = model.run(token[:, None], rows, state)
    return hidden[:, 0], state


def later_rows(model: Model, start: Array, padding: Array | int, is_real: Array) -> Rows:
    """Describe new tokens, [batch, time], that go on from `start` in rows which begin with `padding`."""
    places = jnp.broadcast_to(start + jnp.arange(is_real.shape[1]), is_real.shape)

    def spans(window: int | None) -> Array:
        earliest = places + 1 - window if window else jnp.zeros_like(places)
        return jnp.stack([jnp.maximum(earliest, padding), places], axis=-1)

    return Rows(places - padding, is_real, {window: spans(window) for window in model.windows}, start)


def sample(
    model: Decoder, prompts: Mapping[str, Array], stop_ids: Array, key: Array, sampling: Sampling
) -> tuple[Array, Array]:
    """Return the new tokens, [batch, max_tokens], and each row's length, which includes its stop token."""
    segments = prompts["segments"]
    rows, width = segments.shape
    padding = (segments == 0).sum(axis=1, keepdims=True)

    def decode_one(loop: _LoopState) -> _LoopState:
        logits = constrain(model.logits(loop.hidden), "batch", "vocab")
        token = choose_token(logits, jax.random.fold_in(key, loop.steps), sampling)
        token = jnp.where(loop.is_open, token, 0)
        hidden, state = decode(model, token, width + loop.steps, padding, loop.is_open, loop.state)
        tokens = jnp.where(jnp.arange(sampling.max_tokens) == loop.steps, token[:, None], loop.tokens)
        is_open = loop.is_open & (token[:, None] != stop_ids).all(axis=1)
        return _LoopState(loop.steps + 1, hidden, state, tokens, loop.lengths + loop.is_open, is_open)

    hidden, state = prefill(model, prompts, sampling.max_tokens)
    tokens = jnp.zeros((rows, sampling.max_tokens), jnp.int32)
    start = _LoopState(jnp.int32(0), hidden, state, tokens, tokens[:, 0], segments[:, -1] > 0)
    end = jax.lax.while_loop(
        lambda at: (at.steps < sampling.max_tokens) & at.is_open.any(), decode_one, start
    )
    return end.tokens, end.lengths


def completed_rows(
    model: Decoder, prompts: Mapping[str, Array], stop_ids: Array, key: Array, sampling: Sampling
) -> dict[str, Array]:
    """Sample a completion for each prompt, and return both together as a training batch."""
    tokens, lengths = sample(model, prompts, stop_ids, key, sampling)
    is_new = (jnp.arange(sampling.max_tokens) < lengths[:, None]).astype(jnp.int32)
    inputs = jnp.concatenate([prompts["inputs"], tokens], axis=1)
    segments = jnp.concatenate([prompts["segments"], is_new], axis=1)
    return {
        "inputs": inputs,
        "targets": jnp.roll(inputs, -1, axis=1),
        "segments": segments,
        "positions": jnp.maximum(jnp.cumsum(segments, axis=1) - 1, 0),
        "trained": jnp.pad(is_new, ((0, 0), (prompts["inputs"].shape[1] - 1, 1))),
    }


def choose_token(logits: Array, key: Array, sampling: Sampling) -> Array:
    if not sampling.temperature:
        return logits.argmax(axis=-1)
    logits = (logits - logits.max(axis=-1, keepdims=True)) / sampling.temperature
    if sampling.top_p < 1:
        ordered = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(ordered)
        is_needed = jnp.cumsum(shares, axis=-1) - shares < sampling.top_p
        least = jnp.where(is_needed, ordered, 0).min(axis=-1, keepdims=True)
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    return jax.random.categorical(key, logits)
