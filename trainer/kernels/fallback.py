"""The kernels' sizes in this process, which go back to the released ones once a program fails with them.

They are the process's and not a model's, since all of its programs must follow, whichever of them failed.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from trainer.runtime.cluster import Cluster
from trainer.runtime.hardware import first_line, is_out_of_device_memory
from trainer.spec.accelerators import family_of
from trainer.spec.kernel_sizes import RELEASED, SIZES_VARIABLE, KernelSizes, parse_sizes

T = TypeVar("T")

_has_fallen_back = False


def sizes_in_use(device: Any) -> KernelSizes:
    if _has_fallen_back:
        return RELEASED
    return parse_sizes(os.environ.get(SIZES_VARIABLE, ""), family_of(device.device_kind))


class Fallback:
    """Every process must make the same calls in the same order."""

    def __init__(self, device: Any, cluster: Cluster, warn: Callable[[str], None]) -> None:
        self._device, self._cluster, self._warn = device, cluster, warn

    @property
    def sizes(self) -> KernelSizes:
        return sizes_in_use(self._device)

    def attempt(self, subject: str, build: Callable[[], T]) -> T:
        """`build` traces and compiles. If it fails anywhere, all call it again at the released sizes."""
        if (sizes := self.sizes) == RELEASED:
            return build()
        reason = None
        try:
            built = build()
        except Exception as error:  # JAX, Pallas and XLA each refuse in their own way.
            if is_out_of_device_memory(error):  # Block sizes decide the use of VMEM, and not that of HBM.
                raise
            reason = first_line(error) or type(error).__name__
        if not (reasons := list(filter(None, self._cluster.gather(reason)))):
            return built
        _fall_back()
        built = build()
        # Only now is it known that the sizes were at fault.
        self._warn(
            f"{subject} failed with the kernel sizes {sizes}, so all workers went back to the released ones. "
            f"Please report this: {reasons[0]}"
        )
        return built


def _fall_back() -> None:
    global _has_fallen_back
    _has_fallen_back = True
    jax.clear_caches()  # Its traces hold the former sizes. What has been compiled stays usable.
