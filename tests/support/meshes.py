"""Meshes of this process's CPU devices."""

import itertools
import math

import jax

from trainer.kernels.lowering import Lowering
from trainer.sharding import build_mesh
from trainer.spec.parallelism.mesh import AXES

INTERPRETED = Lowering(is_interpreted=True, upcasts=False)
MESHES_OF_8 = [
    {axis: size for axis, size in zip(AXES, sizes, strict=True) if size > 1}
    for sizes in itertools.product((1, 2, 4, 8), repeat=len(AXES))
    if math.prod(sizes) == 8
]


def mesh_of(**sizes):
    return build_mesh(sizes, jax.devices()[: math.prod(sizes.values())])
