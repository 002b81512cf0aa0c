"""A traced Pallas kernel's FLOPs for each byte that it moves, by walking its grid as the pipeline does.

A block is moved whenever its index differs from that of the step before. Attention gets rows of one document,
and the grouped matmul an even routing.
"""

import math

import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Literal
from jax.sharding import use_abstract_mesh

from tests.support.flops import product_flops
from tests.support.lowering import equations
from trainer.spec.accelerators import family_of

_USED_TILES = 0.75  # of the buffer, which has room for an uneven routing
_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "get": np.take,
}


def ridge_of(mesh):
    """The higher of ours and JAX's, whose figures for a few generations differ."""
    with use_abstract_mesh(mesh):
        chip = pltpu.get_tpu_info()
    ours = family_of(mesh.abstract_device.device_kind).ridge
    return max(ours, chip.bf16_ops_per_second / chip.mem_bw_bytes_per_second)


def intensities(traced, mesh):
    """The lowest of each kernel. What is computed past an array's edge does not count as FLOPs."""
    found, cores = {}, mesh.abstract_device.num_cores
    for call in equations(traced.jaxpr.jaxpr, "pallas_call"):
        name, grid = call.params["name"], call.params["grid_mapping"]
        work = _attention if name.startswith("attention") else _grouped_matmul
        flops, dynamic_size, scalars = work(call, grid.block_mappings)
        sizes = [size if isinstance(size, int) else dynamic_size for size in grid.grid]
        points = np.indices(sizes).reshape(len(sizes), -1)
        moved = sum(_bytes_moved(block, points, scalars, cores) for block in grid.block_mappings)
        found[name] = min(found.get(name, math.inf), flops / moved)
    return found


def block_shape(block):
    return [getattr(axis, "block_size", 1) for axis in block.block_shape]


def _attention(call, blocks):
    (rows, heads, length, _), keys = blocks[0].array_aval.shape, blocks[1].array_aval.shape[2]
    query_block, key_block = (block_shape(block)[2] for block in blocks[:2])
    meets = np.arange(0, keys, key_block) < np.arange(query_block, length + 1, query_block)[:, None]
    meets = meets.T if call.params["name"] == "attention_key_gradients" else meets
    start, steps = (np.tile(each, rows) for each in (meets.argmax(1), meets.sum(1)))
    return heads * steps.sum() * product_flops(call.params["jaxpr"]), steps.max(), [start, steps]


def _grouped_matmul(call, blocks):
    (matrices,) = [block.array_aval.shape for block in blocks if block.array_aval.ndim == 3]
    rows = block_shape(blocks[0])[0]
    used = max(int(_USED_TILES * blocks[0].array_aval.shape[0] / rows), 1)
    return 2 * used * rows * math.prod(matrices[1:]), used, [np.arange(used) * matrices[0] // used]


def _bytes_moved(block, points, scalars, cores):
    indices = np.stack(
        np.broadcast_arrays(points[0], *_evaluate(block.index_map_jaxpr.jaxpr, *points, *scalars))
    )[1:]
    is_moved = np.append(True, np.diff(indices).any(axis=0))
    is_moved[:: math.ceil(len(is_moved) / cores)] = True  # Each core has its own VMEM.
    shape, whole = (np.array(each)[:, None] for each in (block_shape(block), block.array_aval.shape))
    *leading, width = np.minimum(shape, whole - indices[:, is_moved] * shape)
    padded_width = -(-width // 128) * 128  # as it lies in HBM
    return int((np.prod(leading, axis=0) * padded_width).sum()) * block.array_aval.dtype.itemsize


def _evaluate(jaxpr, *arguments):
    """An index map at every point of the grid at once."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variables):
        return [int(each.val) if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        values[equation.outvars[0]] = _OPERATIONS[equation.primitive.name](*read(equation.invars))
    return read(jaxpr.outvars)
