"""What differs between the devices that a Pallas kernel runs on."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

TILE_WIDTH = 128  # of a TPU's vector registers: the last axis of a block is a multiple of this, or whole


@dataclass(frozen=True)
class Lowering:
    is_interpreted: bool
    # Mosaic refuses a bfloat16 product before v4. Tiles are upcast in VMEM, so HBM still holds bfloat16.
    upcasts: bool

    @classmethod
    def for_device(cls, device: Any) -> "Lowering":
        return cls(device.platform != "tpu", device.device_kind in ("TPU v2", "TPU v3"))

    def dot(self, left: Array, right: Array, *, over: tuple[int, int] = (1, 0)) -> Array:
        """The float32 product of two tiles, summed over one axis of each."""
        dtype = jnp.float32 if self.upcasts else right.dtype
        axes = (((over[0],), (over[1],)), ((), ()))
        return jax.lax.dot_general(
            left.astype(dtype), right.astype(dtype), axes, preferred_element_type=jnp.float32
        )

    def call(self, body: Any, name: str, results: Any, *, summed_axes: int, **grid: Any) -> Any:
        """The grid's last `summed_axes` run in order. A chip's two cores may share the others."""
        order = ["parallel"] * (len(grid["grid"]) - summed_axes) + ["arbitrary"] * summed_axes
        return pl.pallas_call(
            body,
            results,
            grid_spec=pltpu.PrefetchScalarGridSpec(**grid),
            compiler_params=pltpu.CompilerParams(dimension_semantics=order),  # type: ignore[arg-type]
            interpret=self.is_interpreted,
            name=name,
        )


def pad_to_multiple(array: Array, axis: int, multiple: int, mode: str = "constant") -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, mode) if widths[axis][1] else array
