"""Next-token prediction on packed rows."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.objectives.totals import Totals


def next_token_loss(model: Decoder, batch: Mapping[str, Array]) -> Totals:
    hidden, routers = model(batch["inputs"], batch["segments"], batch["positions"])
    counts = batch["segments"] > 0
    losses = jnp.where(counts, -model.log_likelihoods(hidden, batch["targets"]), 0)
    return Totals(losses.sum(), counts.sum(), routers)
