"""Choose the kernels that a model uses on a device."""

import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array

from trainer.kernels.attention import AttentionKernel, reference_attention
from trainer.kernels.fallback import sizes_in_use
from trainer.kernels.flash import flash_attention
from trainer.kernels.grouped_matmul import (
    GroupedMatmul,
    Tiles,
    pallas_grouped_matmul,
    reference_grouped_matmul,
)
from trainer.kernels.lowering import Lowering
from trainer.spec.kernel_sizes import KernelSizes
from trainer.spec.recipe.model import Model


class KernelCall(NamedTuple):
    """What decides the program that a Pallas kernel becomes, for a given model and block sizes."""

    key: str  # the kernel's key in the recipe
    dtype: str
    # For attention, the row's length and the spans' columns. For a product, a tile's rows and both widths.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel = reference_attention
    grouped_matmul: GroupedMatmul = reference_grouped_matmul
    traced: set[KernelCall] = field(default_factory=set, compare=False)  # of the Pallas kernels, so far


def choose_kernels(model: Model, device: Any, sizes: KernelSizes | None = None) -> Kernels:
    """Choose by `device` and not by the default back end, which is the CPU during `plan`.

    Without `sizes`, a kernel uses the block sizes that are current when it is traced.
    """
    traced = set[KernelCall]()
    # Layers with different windows share a scan, and so one tiling.
    usual_window = statistics.mode(map(model.window_at, range(model.layers)))

    def lowering() -> Lowering:
        return Lowering.for_device(device, sizes or sizes_in_use(device))

    def attention(q: Array, k: Array, v: Array, spans: Array) -> Array:
        traced.add(KernelCall("attention", q.dtype.name, (k.shape[1], spans.shape[-1])))
        return flash_attention(q, k, v, spans, lowering(), usual_window)

    def grouped_matmul(x: Array, matrices: Array, tiles: Tiles) -> Array:
        traced.add(
            KernelCall("grouped_matmul", x.dtype.name, (len(x) // len(tiles.groups), *matrices.shape[1:]))
        )
        return pallas_grouped_matmul(x, matrices, tiles, lowering())

    names = model.kernel_names(device.platform)
    pallas: dict[str, Any] = {"attention": attention, "grouped_matmul": grouped_matmul}
    return Kernels(**{key: pallas[key] for key in names if names[key] == "pallas"}, traced=traced)
