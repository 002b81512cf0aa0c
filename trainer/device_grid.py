"""Arrange the devices in the shape of a mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils


def device_grid(shape: list[int], devices: Sequence[Any], slices: int) -> np.ndarray:
    """Lay out the devices so that only the data axis crosses the slow network between slices."""
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    within, between = [shape[0] // slices, *shape[1:]], [slices] + [1] * len(shape[1:])
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
