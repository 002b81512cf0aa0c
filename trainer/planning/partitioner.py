"""Partition a program for a TPU pod, with JAX alone.

The program is traced and lowered for the TPU, so it has the TPU's kernels and settings. XLA's CPU back end
then runs the SPMD partitioner that all back ends share, to which a Pallas kernel is an opaque call. The
result is read from a dump, because the later passes widen bfloat16 and then refuse the kernels.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from trainer.spec.accelerators import TpuFamily


def tpu_mesh(family: TpuFamily, sizes: Mapping[str, int]) -> AbstractMesh:
    kind = "TPU7x" if family.name == "tpu7x" else f"TPU {family.name}"
    device = AbstractDevice(device_kind=kind, num_cores=family.cores_per_device, platform="tpu")
    return AbstractMesh(
        tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), abstract_device=device
    )


def lower_for_tpu(traced: jax.stages.Traced, mesh: AbstractMesh) -> jax.stages.Lowered:
    with use_abstract_mesh(mesh):
        return traced.lower(lowering_platforms=("tpu",))


def partition(lowered: jax.stages.Lowered, devices: int) -> str:
    """Return the HLO text of one device's program, just after the SPMD partitioner."""
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": "spmd-partitioning",
            "xla_dump_disable_metadata": True,
            "xla_backend_optimization_level": 0,
        }
        refusal: Exception = FileNotFoundError("XLA did not dump the partitioned program")
        try:  # Nothing is run, so one CPU device can stand for them all.
            lowered.compile(options, device_assignment=(jax.devices("cpu")[0],) * devices)
        except jax.errors.JaxRuntimeError as error:
            refusal = error
        for dump in Path(folder).glob("*.after_spmd-partitioning.*"):
            return dump.read_text()
    raise refusal
