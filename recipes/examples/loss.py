"""Your own loss: a term that turns cross-entropy into focal loss (Lin et al. 2017), and a metric."""

import jax.numpy as jnp


def focal(outputs, gamma=2):
    """The term and each metric have a value for every token. podctl takes their means."""
    cross_entropy, probability = -outputs.log_likelihoods, jnp.exp(outputs.log_likelihoods)
    weight = jnp.maximum(1 - probability, 1e-6) ** gamma
    return (weight - 1) * cross_entropy, {"confident": probability > 0.5}
