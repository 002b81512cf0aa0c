"""The built-in decoder layer, and the wrapper for a user's layer that replaces it."""

from typing import Any

import jax
from flax import nnx
from jax import Array

from trainer.data.sources.storage import Storage
from trainer.data.stream.user_function import UserFunction
from trainer.models.attention import Attention
from trainer.models.context import LayerContext, LayerSetup
from trainer.models.experts import MixtureOfExperts
from trainer.models.layers import FeedForward, RMSNorm


class Identity(nnx.Module):
    """Replaces a norm that the model lacks. It is a module so that a subclass can assign a norm instead."""

    def __call__(self, x: Array) -> Array:
        return x


class DecoderLayer(nnx.Module):
    """The built-in layer, which your `model.layer` may wrap, subclass or replace.

    Its parts are `attention_norm`, `attention`, `feed_forward_norm` (absent in a parallel block) and
    `feed_forward`. It implements `model.parallel_block` and where the norms go, and its parts implement
    the other keys of `model`.

    A layer of your own is a Flax NNX module that is built as `Class(setup, **model.options)` and called as
    this one is. The embedding, the final norm and the loss stay podctl's. These rules apply:

    - Your layers run in a scan, so their weights have the same shapes. `model.layer_every` mixes them with
      built-in ones.
    - Weights are float32, and `x` has the type `train.precision`. Cast a weight with `.astype(x.dtype)`, or
      its product runs in float32.
    - A layer has no state but its weights, and gets no random key after it is built. Its vectors get no
      weight decay.
    - A row holds several documents. A layer that mixes tokens by itself, as a convolution does, must start
      afresh wherever `context.positions` is 0.
    - `generate`, `eval`, `ppo` and `grpo` use a KV cache. So they refuse a layer that mixes tokens by itself,
      calls `attend` twice, or passes it keys other than `model.kv_heads` heads of `model.head_dim`.
    - `model.from` loads the weights that have the built-in names, and says which others start afresh. LoRA
      adapts `Attention` and `FeedForward`.
    - `export` is refused, because transformers cannot run the layer.
    """

    def __init__(self, setup: LayerSetup) -> None:
        model = setup.model
        self.is_parallel = model.parallel_block
        has_pre_norms = not model.reordered_norms

        def norm_if(is_present: bool) -> RMSNorm | Identity:
            return RMSNorm(setup) if is_present else Identity()

        self.attention_norm, self.attention = norm_if(has_pre_norms), Attention(setup)
        if not self.is_parallel:
            self.feed_forward_norm = norm_if(has_pre_norms)
        self.feed_forward = MixtureOfExperts(setup) if model.experts else FeedForward(setup)
        self.post_attention_norm = norm_if(model.has_post_norms)
        self.post_feed_forward_norm = norm_if(model.has_post_norms)

    def __call__(self, x: Array, context: LayerContext) -> Array:
        """Apply the layer. `x` and the result are `[batch, time, dim]`."""
        normed = self.attention_norm(x)
        x = x + self.post_attention_norm(self.attention(normed, context))
        mixed = self.feed_forward(normed if self.is_parallel else self.feed_forward_norm(x), context)
        return x + self.post_feed_forward_norm(mixed)


class OwnLayer:
    """Builds and calls the user's `model.layer`, and checks that it meets the decoder's requirements."""

    def __init__(self, name: str, storage: Storage) -> None:
        self.code = UserFunction(name, "layer", storage)

    def make(self, setup: LayerSetup) -> nnx.Module:
        layer = self.code.with_options(setup, setup.model.options, "model.options")
        if not (isinstance(layer, nnx.Module) and callable(layer)):
            raise self.code.error("is no flax.nnx.Module with a __call__(self, x, context)")
        if not (variables := list(nnx.to_flat_state(nnx.state(layer)))):
            raise self.code.error("has no weights")
        for path, module in nnx.iter_modules(layer):
            for name, value in vars(module).items():
                if isinstance(value, jax.core.Tracer):  # Flax would keep it as a constant.
                    variables.append(((*path, name), value))
        for path, variable in variables:
            if not (isinstance(variable, nnx.Param) and variable.dtype == "float32" and variable.size):
                raise self.code.error(
                    f"holds {'.'.join(map(str, path))}, which is no float32 weight",
                    "Make weights with `weight`, and any other array in __call__. A layer has no state.",
                )
        return layer

    def apply(self, layer: Any, x: Array, context: LayerContext) -> Array:
        with self.code.reporting_errors():
            result = layer(x, context)
        if getattr(result, "shape", None) != x.shape:
            actual = f"the shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
            raise self.code.error(f"returns {actual}", f"Return one array of its input's shape, {x.shape}.")
        # A float32 weight promotes the result to float32, which a test run in float32 would never reveal.
        return result.astype(x.dtype)
