"""Choose the kernels that a model uses on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.kernels.attention import AttentionKernel, reference_attention
from trainer.kernels.fallback import sizes_in_use
from trainer.kernels.flash import flash_attention
from trainer.kernels.grouped_matmul import GroupedMatmul, pallas_grouped_matmul, reference_grouped_matmul
from trainer.kernels.lowering import Lowering
from trainer.spec.kernel_sizes import KernelSizes
from trainer.spec.recipe.model import Model


@dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel = reference_attention
    grouped_matmul: GroupedMatmul = reference_grouped_matmul


def choose_kernels(model: Model, device: Any, sizes: KernelSizes | None = None) -> Kernels:
    """Choose by `device` and not by the default back end, which is the CPU during `plan`.

    Without `sizes`, a kernel uses the block sizes that are current when it is traced.
    """

    def on_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: kernel(*inputs, Lowering.for_device(device, sizes or sizes_in_use(device)))

    names = model.kernel_names(device.platform)
    pallas: dict[str, Any] = {"attention": flash_attention, "grouped_matmul": pallas_grouped_matmul}
    return Kernels(**{key: on_device(pallas[key]) for key in names if names[key] == "pallas"})
