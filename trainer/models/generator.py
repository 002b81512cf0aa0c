"""Continue one prompt on one device, for `podctl generate`.

Generating a token reads every weight once, and a scan would first copy each layer's out of the stack. So here
Python goes through the layers, with one small program for all. A mesh uses `sampling.py`.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from trainer.kernels.attention import reference_attention
from trainer.models.adapters import Weights
from trainer.models.context import LayerContext
from trainer.models.decoder import spans_by_layer
from trainer.models.sampling import Sampling, choose_token
from trainer.models.template import Template

_Cache = tuple[Array, Array]  # one layer's keys and values, each [1, time, kv_heads, head_dim]


def _transposed(weight: Any) -> Any:
    """A matrix is held as [output, input], which one token's product reads in order."""
    return weight.T if weight.ndim == 2 else weight


class Generator:
    def __init__(self, model: Template, weights: Weights) -> None:
        """Consumes `weights`, one stack at a time, so that the model is never in memory twice."""
        self._model, self._rest, stacks = model, weights, flatten_dict(weights.pop("layers"))
        apart = {
            path: [jnp.array(_transposed(own).copy()) for own in np.asarray(stacks.pop(path))]
            for path in list(stacks)
        }
        self._layers = [
            unflatten_dict(dict(zip(apart, own, strict=True))) for own in zip(*apart.values(), strict=True)
        ]
        self._numbers = [jnp.int32(number) for number in range(len(self._layers))]

    def generate(
        self, prompt: list[int], stop_ids: Collection[int], seed: int, rules: Sampling
    ) -> Iterator[int]:
        """With the token that stops it."""
        sizes, tokens, time = self._model.sizes, np.array([prompt], np.int32), 0
        shape = (1, len(prompt) + rules.max_tokens, sizes.kv_heads, sizes.head_dim)
        caches = [jax.device_put((np.zeros(shape, np.float32),) * 2, may_alias=False) for _ in self._layers]
        for step in range(rules.max_tokens):
            with jax.set_mesh(self._model.mesh):
                x, start = self._embed(self._rest, tokens), jnp.int32(time)
                for number, own in enumerate(self._layers):
                    x, caches[number] = self._apply(own, x, start, caches[number], self._numbers[number])
                time += tokens.shape[1]
                tokens = np.asarray(self._choose(self._rest, x, seed, step, rules))
            yield (token := tokens.item())
            if token in stop_ids:
                return

    @functools.partial(jax.jit, static_argnums=0)
    def _embed(self, rest: Weights, tokens: Array) -> Array:
        return self._model.bind(self._model.abstract | rest).embed(tokens)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
    def _apply(
        self, own: Weights, x: Array, start: Array, cache: _Cache, number: Array
    ) -> tuple[Array, _Cache]:
        sizes, positions, length = self._model.sizes, start + jnp.arange(x.shape[1])[None], cache[0].shape[1]
        spans_of = spans_by_layer(
            sizes, lambda window: jnp.stack([positions + 1 - (window or length), positions], -1)
        )

        def attend_to_cache(cache: _Cache, layer: Array, q: Array, *new: Array) -> tuple[Array, _Cache]:
            keys, values = (
                jax.lax.dynamic_update_slice_in_dim(old, part, start, 1)
                for old, part in zip(cache, new, strict=True)
            )
            return reference_attention(q, keys, values, spans_of(layer)), (keys, values)

        decoder = self._model.bind(self._model.abstract | {"layers": jax.tree.map(_transposed, own)})
        context = LayerContext(sizes, number, positions, positions >= 0, attend_to_cache, cache)
        return decoder.kind.apply(decoder.layers, x, context), context.cache

    @functools.partial(jax.jit, static_argnums=(0, 5))
    def _choose(self, rest: Weights, x: Array, seed: int, step: int, rules: Sampling) -> Array:
        decoder = self._model.bind(self._model.abstract | rest)
        logits = decoder.logits(decoder.final_norm(x[:, -1]))
        return choose_token(logits, jax.random.fold_in(jax.random.key(seed), step), rules)[None]
