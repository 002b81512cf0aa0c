"""Continue one prompt on one device, for `podctl generate`.

Generating a token reads every weight once, and a scan would first copy each layer's weights out of the stack.
So a Python loop runs the layers, which share one small program. Generation on a mesh is in `sampling.py`.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from trainer.models.abstract_model import AbstractModel
from trainer.models.adapters import Weights
from trainer.models.context import LayerContext
from trainer.models.sampling import Sampling, choose_token, later_rows
from trainer.models.stacks import Stack


class _Layer(NamedTuple):
    stack: Stack
    number: Array
    weights: Weights


def _transposed(weight: Any) -> Any:
    """Matrices are held as [output, input], so that one token's product reads memory in order."""
    return weight.T if weight.ndim == 2 else weight


class Generator:
    def __init__(self, model: AbstractModel, weights: Weights) -> None:
        """Consume `weights` one stack at a time, so that the model is never in memory twice."""
        self._model, self._outer_weights = model, weights
        layers: dict[int, _Layer] = {}
        for stack in model.stacks:
            arrays = flatten_dict(weights.pop(stack.name))
            unstacked = {
                path: [jnp.array(_transposed(array).copy()) for array in np.asarray(arrays.pop(path))]
                for path in list(arrays)
            }
            for index, number in enumerate(stack.numbers):
                layer_weights = unflatten_dict({path: parts[index] for path, parts in unstacked.items()})
                layers[number] = _Layer(stack, jnp.int32(number), layer_weights)
        self._layers = [layers[number] for number in sorted(layers)]

    def generate(
        self, prompt: list[int], stop_ids: Collection[int], seed: int, sampling: Sampling
    ) -> Iterator[int]:
        """Yield the new tokens, including the one that stops the text."""
        tokens, place = np.array([prompt], np.int32), 0
        length = len(prompt) + sampling.max_tokens
        with jax.set_mesh(self._model.mesh):
            states = [self._empty_state(layer.stack.name, length) for layer in self._layers]
        for step in range(sampling.max_tokens):
            with jax.set_mesh(self._model.mesh), self._model.tracing():
                x, start = self._embed(self._outer_weights, tokens), jnp.int32(place)
                for index, (stack, number, weights) in enumerate(self._layers):
                    x, states[index] = self._apply(stack.name, weights, number, x, start, states[index])
                place += tokens.shape[1]
                tokens = np.asarray(self._choose(self._outer_weights, x, seed, step, sampling))
            yield (token := tokens.item())
            if token in stop_ids:
                return

    def _stack(self, name: str) -> Stack:
        """The jitted methods take a stack's name, which is much quicker to hash than the stack."""
        return next(stack for stack in self._model.stacks if stack.name == name)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _empty_state(self, name: str, length: int) -> Any:
        return self._model.bind(self._model.abstract).empty_state(self._stack(name), 1, 1, length)

    @functools.partial(jax.jit, static_argnums=0)
    def _embed(self, outer_weights: Weights, tokens: Array) -> Array:
        return self._model.bind(self._model.abstract | outer_weights).embed(tokens)

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
    def _apply(
        self, name: str, weights: Weights, number: Array, x: Array, start: Array, state: Any
    ) -> tuple[Array, Any]:
        decoder = self._model.bind(self._model.abstract | {name: jax.tree.map(_transposed, weights)})
        rows = later_rows(decoder.settings, start, 0, jnp.ones(x.shape[:2], bool))
        context = LayerContext(self._stack(name).model, number, rows, decoder.attention, state, index=0)
        return decoder.run_layer(getattr(decoder, name), x, context), context.state

    @functools.partial(jax.jit, static_argnums=(0, 5))
    def _choose(self, outer_weights: Weights, x: Array, seed: int, step: int, sampling: Sampling) -> Array:
        decoder = self._model.bind(self._model.abstract | outer_weights)
        logits = decoder.logits(decoder.final_norm(x[:, -1]))
        return choose_token(logits, jax.random.fold_in(jax.random.key(seed), step), sampling)[None]
