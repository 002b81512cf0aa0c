"""What JAX alone can tell about a program for a TPU: lower it, and inspect its traced Pallas kernels."""

import base64
import math
import re

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from trainer.spec.parallelism.mesh import AXES

SPLIT_ATTENTION = {"attention_forward", "attention_key_gradients", "attention_query_gradient"}
FUSED_ATTENTION = {"attention_forward", "attention_backward"}
GROUPED_MATMUL = {"grouped_matmul", "grouped_matmul_gradient"}
_USUAL_VMEM_LIMIT = 16 << 20  # XLA's xla_tpu_scoped_vmem_limit_kib
# Each generation's `device_kind`, and the cores of one device.
DEVICES = {
    "v2": ("TPU v2", 1),
    "v3": ("TPU v3", 1),
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


def abstract_mesh(family, **sizes):
    kind, cores = DEVICES[family]
    device = AbstractDevice(device_kind=kind, num_cores=cores, platform="tpu")
    shape = tuple(sizes.get(axis, 1) for axis in AXES)
    return AbstractMesh(shape, AXES, (AxisType.Auto,) * len(AXES), abstract_device=device)


def lowered_kernels(traced, mesh):
    """The names of the Mosaic kernels in the lowered program. Raises if it does not lower."""
    return {name for name, _ in _mosaic_modules(traced, mesh)}


def kernel_precisions(traced, mesh):
    """Whether each lowered kernel asks Mosaic for float32 products."""
    return {name: b"contract_precision<fp32>" in module for name, module in _mosaic_modules(traced, mesh)}


def _mosaic_modules(traced, mesh):
    with use_abstract_mesh(mesh):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls = re.findall(r'@tpu_custom_call.*?body\\22: ?\\22([^\\]+).*kernel_name = "(\w+)"', text)
    return [(name, base64.b64decode(body)) for body, name in calls]


def kernel_faults(traced, mesh):
    """What only the real compiler would refuse, as (kernel, fault) pairs. The limits are JAX's own."""
    with use_abstract_mesh(mesh):
        chip = pltpu.get_tpu_info()
    faults = set()
    for call in equations(traced.jaxpr.jaxpr, "pallas_call"):
        operands = (value for dot in equations(call.params["jaxpr"], "dot_general") for value in dot.invars)
        smem, vmem = memory_of(call)
        limit = call.params["compiler_params"].vmem_limit_bytes or _USUAL_VMEM_LIMIT
        found = {
            "bfloat16 matmul": chip.generation < 4
            and any(one.aval.dtype == jnp.bfloat16 for one in operands),
            "SMEM": smem > chip.smem_capacity_bytes,
            "VMEM": not vmem <= limit <= chip.vmem_capacity_bytes,
        }
        faults |= {(call.params["name"], fault) for fault, is_found in found.items() if is_found}
    return faults


def memory_of(call):
    """A kernel's bytes of SMEM and of VMEM. The values that its body computes are not counted."""
    grid, references = call.params["grid_mapping"], [value.aval for value in call.params["jaxpr"].invars]
    blocks = range(grid.num_index_operands, len(references) - grid.num_scratch_operands)
    smem = vmem = 0
    for place, reference in enumerate(references):
        buffers = 2 if place in blocks else 1  # The next block is fetched while this one is in use.
        if reference.memory_space == pltpu.SMEM:
            smem += buffers * math.prod(reference.shape) * reference.dtype.itemsize
        else:
            vmem += buffers * _tiled_bytes(reference.shape, reference.dtype.itemsize)
    return smem, vmem


def _tiled_bytes(shape, item_bytes):
    """VMEM pads the last two axes to tiles of 8 x 128 words of 32 bits."""
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading) * math.ceil(rows * item_bytes / 32) * math.ceil(columns / 128) * 4096


def equations(jaxpr, primitive):
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, primitive)
