"""Build Pallas calls for a device, handling the differences between TPU generations."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from trainer.spec.accelerators import TpuFamily, family_of
from trainer.spec.kernel_sizes import RELEASED, SMALLEST_VMEM, KernelSizes, default_sizes, usable_vmem_mib

# This is the width of a TPU's vector registers. A block's last axis is a multiple of it, or is not split.
TILE_WIDTH = 128


@dataclass(frozen=True)
class Lowering:
    is_interpreted: bool
    # Mosaic refuses a bfloat16 product before v4. Tiles are upcast in VMEM, so HBM still holds bfloat16.
    upcasts: bool
    sizes: KernelSizes = RELEASED
    family: TpuFamily = SMALLEST_VMEM

    @classmethod
    def for_device(cls, device: Any, sizes: KernelSizes | None = None) -> "Lowering":
        family = family_of(device.device_kind)
        upcasts = device.device_kind in ("TPU v2", "TPU v3")
        return cls(device.platform != "tpu", upcasts, sizes or default_sizes(family), family or SMALLEST_VMEM)

    @property
    def vmem_limit_bytes(self) -> int | None:
        """Return None to keep the compiler's limit, which is 16 MiB or more."""
        if self.sizes == RELEASED or self.family.vmem_mib == SMALLEST_VMEM.vmem_mib:
            return None
        return usable_vmem_mib(self.family) << 20

    def dot(self, left: Array, right: Array, *, over: tuple[int, int] = (1, 0)) -> Array:
        """Return the float32 product of two tiles, contracted over one axis of each."""
        dtype = jnp.float32 if self.upcasts else right.dtype
        axes = (((over[0],), (over[1],)), ((), ()))
        # By default, a TPU rounds float32 operands to bfloat16. That loses nothing of an upcast tile.
        precision = jax.lax.Precision.HIGHEST if right.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
        return jax.lax.dot_general(
            left.astype(dtype), right.astype(dtype), axes, precision, preferred_element_type=jnp.float32
        )

    def call(
        self, body: Any, name: str, results: Any, *, summed_axes: int, cost: pl.CostEstimate, **grid: Any
    ) -> Any:
        """Build a call whose last `summed_axes` grid axes run in order. Two cores may split the others.

        XLA's scheduler takes from `cost` how much of a collective it can hide behind the call.
        """
        order = ["parallel"] * (len(grid["grid"]) - summed_axes) + ["arbitrary"] * summed_axes
        return pl.pallas_call(
            body,
            results,
            grid_spec=pltpu.PrefetchScalarGridSpec(**grid),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=order,  # type: ignore[arg-type]
                vmem_limit_bytes=self.vmem_limit_bytes,
            ),
            cost_estimate=cost,
            interpret=self.is_interpreted,
            name=name,
        )


def covering_block(length: int, count: int) -> int:
    """Return the smallest multiple of `TILE_WIDTH` such that `count` blocks of it cover the length."""
    return pl.cdiv(length, count * TILE_WIDTH) * TILE_WIDTH


def pad_to_multiple(array: Array, axis: int, multiple: int, mode: str = "constant") -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, mode) if widths[axis][1] else array
