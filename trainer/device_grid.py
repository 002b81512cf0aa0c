"""Arrange the devices in the shape of a mesh."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils

from trainer.spec.accelerators import family_of
from trainer.spec.parallelism.mesh import AXES
from trainer.spec.parallelism.torus import Placement, place, torus_of


def device_grid(shape: list[int], devices: Sequence[Any], slices: int) -> np.ndarray:
    """Lay out the devices so that only the data axis crosses the slow network between slices.

    `shape` has the size of each of `AXES`.
    """
    if slices == 1:
        return _slice_grid(shape, devices)
    indices = sorted({device.slice_index for device in devices})
    by_slice = ([device for device in devices if device.slice_index == index] for index in indices)
    return np.concatenate([_slice_grid([shape[0] // slices, *shape[1:]], members) for members in by_slice])


def _slice_grid(shape: list[int], devices: Sequence[Any]) -> np.ndarray:
    if devices[0].platform != "tpu":
        return mesh_utils.create_device_mesh(shape, devices)
    physical, family = _physical_grid(devices), family_of(devices[0].device_kind)
    if physical is None:
        return np.reshape(devices, shape)
    # A single axis needs no place, and JAX knows the order that makes a small slice one ring. It refuses
    # a chip whose cores are separate devices, though, if its family's are usually one.
    if family is None or (
        max(shape) == len(devices) and physical.flat[-1].core_on_chip < family.devices_per_chip
    ):
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    torus = torus_of(family, physical.shape[1:], len(physical))
    ascending = physical.transpose(0, *(1 + np.argsort(physical.shape[1:], kind="stable")))
    placement = place(torus, dict(zip(AXES, shape, strict=True)))
    return _arranged(ascending.reshape(torus.shape), placement).reshape(shape)


def _physical_grid(devices: Sequence[Any]) -> np.ndarray | None:
    """Index the devices by core and coordinates. Return None if they are scattered and fill no box."""
    places = np.array([(device.core_on_chip, *device.coords) for device in devices])
    extents = np.ptp(places, axis=0) + 1
    if math.prod(extents) != len(devices):
        return None
    return np.asarray(devices)[np.lexsort(places.T[::-1])].reshape(extents)


def _arranged(physical: np.ndarray, placement: Placement) -> np.ndarray:
    """Split each dimension among the axes, and order the parts by axis. A chip's devices stay adjacent."""
    parts = [(axis, dimension) for dimension in range(physical.ndim) for axis in reversed(list(placement))]
    split = physical.reshape([placement[axis][dimension] for axis, dimension in parts])
    by_axis = sorted(parts, key=lambda part: (AXES.index(part[0]), part[1] == 0, part[1]))
    return split.transpose([parts.index(part) for part in by_axis])
