"""Your own layer: Llama's, and with `gated` a sigmoid gate on each head's output (Qiu et al. 2025)."""

import jax
from flax import nnx

from trainer import api


class Layer(nnx.Module):
    def __init__(self, setup, gated=False):
        model, self.is_gated = setup.model, gated
        self.attention_norm = api.RMSNorm(setup)
        self.attention = api.Attention(setup)
        self.feed_forward_norm = api.RMSNorm(setup)
        self.feed_forward = api.MixtureOfExperts(setup) if model.experts else api.FeedForward(setup)
        if gated:
            self.head_gate = api.weight(setup, (model.dim, model.heads), ("embed", "heads"))

    def __call__(self, x, context):
        """x and the result: [batch, time, dim]."""
        normed = self.attention_norm(x)
        heads = context.attend(*self.attention.to_heads(normed, context))
        if self.is_gated:
            heads *= jax.nn.sigmoid(normed @ self.head_gate[...].astype(x.dtype))[..., None]
        x = x + self.attention.from_heads(heads)
        return x + self.feed_forward(self.feed_forward_norm(x), context)
