"""Continue prompts token by token, with a cache of keys and values."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.kernels.attention import key_heads_axis, reference_attention
from trainer.models.decoder import Decoder, spans_by_layer
from trainer.sharding import Axes, constrain
from trainer.spec.recipe.model import Model

Cache = tuple[Array, Array]  # keys and values, each [layers, batch, time, kv_heads, head_dim]


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float  # 0 takes the likeliest token
    top_p: float = 1.0


class _DecodeState(NamedTuple):
    steps: Array
    hidden: Array  # [batch, dim], of the last token
    cache: Cache
    tokens: Array
    lengths: Array
    is_open: Array


def cache_axes(sizes: Model) -> Axes:
    return None, "batch", None, key_heads_axis(sizes.kv_heads), None


def prefill(model: Decoder, prompts: Mapping[str, Array], max_tokens: int) -> tuple[Array, Cache]:
    """Each row of `prompts` is one, after its padding. Returns its last token's hidden state."""
    sizes, segments = model.sizes, prompts["segments"]
    (rows, width), within_rows = segments.shape, model.attention_within(segments)

    def read(cache: Cache, layer: Array, q: Array, k: Array, v: Array) -> tuple[Array, Cache]:
        return within_rows(_update_cache(sizes, cache, layer, 0, k, v), layer, q, k, v)

    empty = jnp.zeros((sizes.layers, rows, width + max_tokens, sizes.kv_heads, sizes.head_dim), model.dtype)
    hidden, cache, _ = model.run(prompts["inputs"], prompts["positions"], segments > 0, read, (empty, empty))
    return hidden[:, -1], cache


def decode(
    model: Decoder, token: Array, time: Array, padding: Array, is_open: Array, cache: Cache
) -> tuple[Array, Cache]:
    """One more token in each row, at the same place in the cache. padding: [batch, 1]."""

    def spans_within(window: int | None) -> Array:
        first = jnp.maximum(padding, time + 1 - (window or cache[0].shape[2]))
        return jnp.stack([first, jnp.broadcast_to(time, first.shape)], axis=-1)

    spans_of = spans_by_layer(model.sizes, spans_within)

    def attend_to_cache(cache: Cache, layer: Array, q: Array, k: Array, v: Array) -> tuple[Array, Cache]:
        keys, values = _update_cache(model.sizes, cache, layer, time, k, v)
        return reference_attention(q, keys[layer], values[layer], spans_of(layer)), (keys, values)

    hidden, cache, _ = model.run(token[:, None], time - padding, is_open[:, None], attend_to_cache, cache)
    return hidden[:, 0], cache


def _update_cache(sizes: Model, cache: Cache, layer: Array, time: Array | int, *new: Array) -> Cache:
    keys, values = (
        constrain(jax.lax.dynamic_update_slice(old, part[None], (layer, 0, time, 0, 0)), *cache_axes(sizes))
        for old, part in zip(cache, new, strict=True)
    )
    return keys, values


def sample(
    model: Decoder, prompts: Mapping[str, Array], stop_ids: Array, key: Array, rules: Sampling
) -> tuple[Array, Array]:
    """Returns the new tokens, [batch, max_tokens], and how many of them count, with the one that stopped."""
    segments = prompts["segments"]
    (rows, width), padding = segments.shape, (segments == 0).sum(axis=1, keepdims=True)

    def decode_one(now: _DecodeState) -> _DecodeState:
        logits = constrain(model.logits(now.hidden), "batch", "vocab")
        token = jnp.where(now.is_open, choose_token(logits, jax.random.fold_in(key, now.steps), rules), 0)
        hidden, cache = decode(model, token, width + now.steps, padding, now.is_open, now.cache)
        tokens = jnp.where(jnp.arange(rules.max_tokens) == now.steps, token[:, None], now.tokens)
        is_open = now.is_open & (token[:, None] != stop_ids).all(axis=1)
        return _DecodeState(now.steps + 1, hidden, cache, tokens, now.lengths + now.is_open, is_open)

    hidden, cache = prefill(model, prompts, rules.max_tokens)
    tokens = jnp.zeros((rows, rules.max_tokens), jnp.int32)
    start = _DecodeState(jnp.int32(0), hidden, cache, tokens, tokens[:, 0], segments[:, -1] > 0)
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
