"""Next-token prediction on packed rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder


def next_token_loss(model: Decoder, batch: Mapping[str, Array]) -> tuple[Array, Array]:
    logits = model(batch["inputs"], batch["segments"], batch["positions"])
    # A masked sum and not a gather, which would need the whole vocabulary on each device.
    is_target = batch["targets"][..., None] == jnp.arange(logits.shape[-1])
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
    counts = batch["segments"] > 0
    return jnp.where(counts, losses, 0).sum(), counts.sum()
