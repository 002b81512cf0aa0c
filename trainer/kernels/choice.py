"""Which kernels a model uses on a device."""

import functools
from dataclasses import dataclass
from typing import Any

from trainer.kernels.attention import AttentionKernel, reference_attention
from trainer.kernels.flash import flash_attention
from trainer.kernels.grouped_matmul import GroupedMatmul, pallas_grouped_matmul, reference_grouped_matmul
from trainer.kernels.lowering import Lowering
from trainer.spec.recipe.model import Model


@dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel = reference_attention
    grouped_matmul: GroupedMatmul = reference_grouped_matmul


def choose_kernels(model: Model, device: Any) -> Kernels:
    """By the mesh's device and not the default back end, which is the CPU during `plan`."""
    names, lowering = model.kernel_names(device.platform), Lowering.for_device(device)
    pallas: dict[str, Any] = {"attention": flash_attention, "grouped_matmul": pallas_grouped_matmul}
    return Kernels(
        **{job: functools.partial(pallas[job], lowering=lowering) for job in names if names[job] == "pallas"}
    )
