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
        self.on_falling_back: Callable[[], None] = lambda: None

    @property
    def sizes(self) -> KernelSizes:
        return sizes_in_use(self._device)

    def attempt(self, subject: str, build: Callable[[], T]) -> T:
        """Call `build`, which compiles. If it fails on any process, all retry at the released sizes.

        If it lacks device memory on any process, all raise that error, so that they can go on alike.
        """
        global _has_fallen_back
        sizes = self.sizes
        result, shortage, reason = self._on_all(build, is_last_try=sizes == RELEASED)
        if reason and not shortage:  # Block sizes decide the use of VMEM, and not that of HBM.
            _has_fallen_back = True
            jax.clear_caches()  # Cached traces hold the former sizes. What has been compiled stays usable.
            result, shortage, _ = self._on_all(build, is_last_try=True)
            # Only now is it known that the sizes were at fault.
            self._warn(
                f"{subject} failed with the kernel sizes {sizes}, so all workers went back to the released "
                f"ones. Please report this: {reason}"
            )
            self.on_falling_back()
        if shortage:
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {shortage}")
        return result

    def _on_all(self, build: Callable[[], Any], *, is_last_try: bool) -> tuple[Any, str | None, str | None]:
        """Return the result, any process's lack of device memory, and any process's other failure."""
        result = shortage = reason = None
        try:
            result = build()
        except Exception as error:  # JAX, Pallas and XLA each raise their own types.
            if is_out_of_device_memory(error):
                shortage = first_line(error)
            elif is_last_try:
                raise
            else:
                reason = first_line(error) or type(error).__name__
        shortages, reasons = zip(*self._cluster.gather([shortage, reason]), strict=True)
        return result, next(filter(None, shortages), None), next(filter(None, reasons), None)
