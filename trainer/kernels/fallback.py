"""Fall back to the released kernel block sizes once a program fails to compile with other sizes.

The sizes are global to the process, since all of its programs must fall back if any one of them fails.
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
        """Call `build`, which compiles. If it fails on any process, all retry at the released sizes."""
        global _has_fallen_back
        if (sizes := self.sizes) == RELEASED:
            return build()
        reason = None
        try:
            result = build()
        except Exception as error:  # JAX, Pallas and XLA each raise their own types.
            if is_out_of_device_memory(error):  # Block sizes decide the use of VMEM, and not that of HBM.
                raise
            reason = first_line(error) or type(error).__name__
        if not (reasons := list(filter(None, self._cluster.gather(reason)))):
            return result
        _has_fallen_back = True
        jax.clear_caches()  # Cached traces hold the former sizes. What has been compiled stays usable.
        result = build()
        # Only now is it known that the sizes were at fault.
        self._warn(
            f"{subject} failed with the kernel sizes {sizes}, so all workers went back to the released ones. "
            f"Please report this: {reasons[0]}"
        )
        return result
