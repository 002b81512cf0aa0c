"""Your own optimizer: AdamW, and with `cautious` its cautious form (Liang et al. 2024)."""

import jax
import jax.numpy as jnp
import optax


def adamw(settings, cautious=False):
    """Gives the direction alone. podctl clips, adds the weight decay and applies the learning rate."""
    beta1, beta2 = settings.beta1, settings.beta2

    def init(weights):
        zeros = jax.tree.map(jnp.zeros_like, weights)
        return {"step": 0, "mean": zeros, "square": zeros}

    def update(gradients, state, weights):
        step = state["step"] + 1
        mean = jax.tree.map(lambda old, g: beta1 * old + (1 - beta1) * g, state["mean"], gradients)
        square = jax.tree.map(lambda old, g: beta2 * old + (1 - beta2) * g**2, state["square"], gradients)

        def direction(mean, square, gradient):
            adam = mean / (1 - beta1**step) / (jnp.sqrt(square / (1 - beta2**step)) + settings.epsilon)
            agrees = adam * gradient > 0
            return adam * agrees / jnp.maximum(agrees.mean(), 1e-3) if cautious else adam

        return jax.tree.map(direction, mean, square, gradients), {
            "step": step,
            "mean": mean,
            "square": square,
        }

    return optax.GradientTransformation(init, update)
