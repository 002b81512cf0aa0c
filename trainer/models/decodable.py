"""Check that the user's layer gives the right result with a KV cache, and on rows that share a context."""

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.abstract_model import AbstractModel
from trainer.models.context import LayerContext
from trainer.models.decoder import SCORER
from trainer.sharding import devices_along
from trainer.spec.parallelism.mesh import VOCAB_MULTIPLE

_HINT = "Such a layer can be pre-trained and tuned, but not sampled from or scored by `eval`."
_SHARED = 4  # the position of the token that both texts have


def check_decodable(model: AbstractModel) -> None:
    """Run two layers, with random weights and no attention, on two texts that share just one token."""
    if not model.own_layer:
        return
    code, settings = model.own_layer.code, model.settings
    changes = {"layers": min(settings.layers, 2), "layer_every": None, "grouped_matmul": "reference"}
    probe_settings = settings.for_inference().model_copy(update=changes)
    probe = AbstractModel(probe_settings, VOCAB_MULTIPLE, SCORER, "float32", model.mesh, model.storage)
    calls = []

    def attend_to_itself(context: LayerContext, q: Array, k: Array, v: Array) -> Array:
        calls.append({k.shape[2:], v.shape[2:]})
        return q + (k + v).mean(axis=2, keepdims=True)

    @jax.jit
    def difference() -> Array:
        leaves, structure = jax.tree.flatten(probe.abstract)
        drawn = [
            jax.lax.with_sharding_constraint(
                leaf + jax.random.normal(jax.random.key(n), leaf.shape) / 20, abstract.sharding
            )
            for n, (leaf, abstract) in enumerate(
                zip(jax.tree.leaves(probe.initialize(0)), leaves, strict=True)
            )
        ]
        # Odd rows start one position later, and differ from even rows in every token except at `_SHARED`.
        is_odd = jnp.arange(2 * devices_along("batch"))[:, None] % 2
        positions = jnp.arange(2 * _SHARED * devices_along("length")) + is_odd
        tokens = jnp.where(positions == _SHARED, 0, (positions + is_odd) % VOCAB_MULTIPLE)
        decoder = probe.bind(jax.tree.unflatten(structure, drawn))
        decoder.attention = attend_to_itself
        hidden, _ = decoder(tokens, jnp.ones_like(tokens), positions)
        first, second = hidden[0, _SHARED], hidden[1, _SHARED - 1]
        return jnp.abs(first - second).max()

    with jax.set_mesh(model.mesh):
        is_mixed = float(difference()) > 1e-4
    if len(calls) > 1 or any(shapes != {(settings.kv_heads, settings.head_dim)} for shapes in calls):
        raise code.error(
            "does not fit the KV cache, which holds one call's model.kv_heads of model.head_dim", _HINT
        )
    if is_mixed:
        raise code.error(
            "mixes tokens outside context.attend, or counts them without context.positions", _HINT
        )
