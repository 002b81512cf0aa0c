"""Check the ragged all-to-all on the real devices, before a run uses it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from trainer.kernels.grouped_matmul import Tiles
from trainer.models.dispatch import sort_by_expert
from trainer.models.exchange import Exchange
from trainer.models.transport import Arrays, Transport, choose_transport, padded
from trainer.runtime.hardware import first_line
from trainer.sharding import devices_along, first_along, mesh_axes, per_device
from trainer.spec.errors import WorkError
from trainer.spec.parallelism.experts import expert_buffer
from trainer.spec.recipe.model import Model

_TOKENS = 2048  # per device


def check_exchange(model: Model, mesh: Mesh, dtype: Any, key: str = "model") -> list[str]:
    """Raise if the ragged exchange is wrong, or return a line for the log. Every process must call this."""
    subject = f"The ragged all-to-all of this {mesh.devices.flat[0].device_kind}"
    hint = f"Pass --set {key}.exchange=padded, and please report this."
    with jax.set_mesh(mesh):
        if not model.experts or not mesh_axes("experts") or (transport := choose_transport(model)) is padded:
            return []
        try:
            wrong = int(count_wrong_tokens(model, dtype, transport))
        except jax.errors.JaxRuntimeError as error:
            raise WorkError(f"{subject} failed: {first_line(error)}", hint=hint) from error
    if wrong:
        raise WorkError(f"{subject} delivered {wrong:,} tokens wrongly.", hint=hint)
    return ["the ragged all-to-all delivers every token to its experts and back"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def count_wrong_tokens(model: Model, dtype: Any, transport: Transport) -> Array:
    """Exchange tokens among experts whose exact result each sender can work out by itself.

    The tokens are small whole numbers. A choice's gate names its expert, and an expert returns only the rows
    that name it. One routing is random. In the other, all tokens choose alike, which takes further rounds.
    """
    count, top_k, devices = model.experts or 0, model.experts_per_token, devices_along("experts")
    buffer = expert_buffer(model.for_inference(), _TOKENS, devices)

    def compute(rows: Arrays, _: Any, tiles: Tiles) -> Array:
        experts = first_along("experts", count // devices) + tiles.groups.repeat(buffer.tile)
        is_used = jnp.arange(buffer.rows) < tiles.used * buffer.tile
        return rows[0] * (is_used & (rows[1] == experts + 1))[:, None]

    def wrong_tokens(popular: Array) -> Array:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(popular), first_along("devices", 1)))
        x = jax.random.randint(keys[0], (_TOKENS, model.dim), 1, 4).astype(dtype)
        first = jax.random.randint(keys[1], (_TOKENS, 1), 0, popular)
        is_real = jnp.arange(_TOKENS)[:, None] % 16 > 0
        experts = jnp.where(is_real, (first + jnp.arange(top_k)) % count, count)
        row_map, loads = sort_by_expert(experts, count, 1, experts.size)
        exchange = Exchange(compute, buffer, transport, mesh_axes("experts"))
        result = exchange((x, experts + 1.0), row_map, loads, None)
        return (result != x * top_k * is_real).any(axis=1).sum()

    on_device = per_device(lambda cases: jax.lax.map(wrong_tokens, cases), [(None,)], ("devices",))
    return on_device(jnp.array([count, 1])).sum()
