"""Compile or partition a train step for a TPU (after `keep_offline`), or trace the user's code for sizes."""

import math
import re
import sys
from typing import Any, cast

import jax
from jax.sharding import Mesh

from trainer.checkpoints.integrity import State
from trainer.data.sources.storage import Storage
from trainer.kernels.fallback import Fallback
from trainer.planning import hlo
from trainer.planning.offline import abstract_devices
from trainer.planning.partitioner import lower_for_tpu, partition, tpu_mesh
from trainer.runtime import hardware
from trainer.runtime.cluster import Cluster, Membership
from trainer.sharding import build_mesh
from trainer.spec.errors import UserError, WorkError
from trainer.spec.estimates.workload import OwnSizes, StepWork, Workload
from trainer.training.step import StepFunctions
from trainer.training.strategy import measure_own_sizes


def compile_step(work: Workload, files_root: str | None = None) -> dict[str, Any]:
    devices = abstract_devices(work.accelerator, work.slices)
    fallback = Fallback(devices[0], Cluster(Membership()), lambda line: print(line, file=sys.stderr))
    mesh = build_mesh(work.mesh, devices)
    functions = StepFunctions(
        work.recipe, work.vocab_size, mesh, storage=Storage(files_root), fallback=fallback
    )
    state = functions.abstract_state
    report = _state_sizes(state) | {"method": "compiler", "limit": devices[0].device_memory_bytes_limit}
    try:
        compiled = functions.compile_train_step()
        sampling = functions.compile_rollout().memory_analysis() if work.recipe.has_rollouts else None
    except UserError:
        raise
    except MemoryError:
        raise WorkError("The compile ran out of host memory.", hint="Free some, or pass --quick.") from None
    except Exception as error:  # JAX, Pallas and XLA each raise their own types of error.
        if hardware.is_out_of_device_memory(error):
            return report | {"fits": False, "peak": hardware.needed_bytes(error)}
        raise WorkError(
            f"The TPU compiler refused the step: {hardware.first_line(error)}",
            hint="If this names a kernel, try --set model.attention=reference or fewer rows on a device. "
            "To rule out the XLA flags, set LIBTPU_INIT_ARGS to nothing.",
        ) from None
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert text and memory  # noqa: PT018
    peak = memory.peak_memory_in_bytes  # The sum of arguments and temporaries would overestimate it.
    if sampling:  # Sampling takes only the weights, but the rest of the state stays in memory.
        other_state = _bytes_per_device(state) - _bytes_per_device(state["weights"])
        sampling_peak = sampling.peak_memory_in_bytes + other_state
        peak = max(peak, sampling_peak)
        if sampling_peak > report["limit"]:
            return report | {"fits": False, "peak": peak}
    report |= {"peak": peak, "traffic": list(hlo.traffic(text, work.mesh).items())}
    return report | {"fits": True, "pallas_calls": hlo.kernel_names(text)}


def partition_step(work: Workload, files_root: str | None = None) -> dict[str, Any]:
    """Report what needs no TPU compiler: the state's size, the collectives and the kernels."""
    mesh = tpu_mesh(work.accelerator.family, work.mesh)
    functions = StepFunctions(work.recipe, work.vocab_size, cast(Mesh, mesh), storage=Storage(files_root))
    try:
        lowered = lower_for_tpu(functions.trace_train_step(), mesh)
        traffic = hlo.traffic(partition(lowered, mesh.size), work.mesh) if mesh.size > 1 else {}
    except UserError:
        raise
    except Exception as error:  # JAX, Pallas and XLA each raise their own types of error.
        raise WorkError(
            f"The step could not be partitioned for a {work.accelerator.name}: {hardware.first_line(error)}",
            hint="If this names a kernel, try --set model.attention=reference. --quick gives an estimate.",
        ) from None
    kernels = re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', lowered.as_text())
    return _state_sizes(functions.abstract_state) | {
        "method": "partitioned",
        "traffic": list(traffic.items()),
        "pallas_calls": sorted(set(kernels)),
    }


def _state_sizes(state: State) -> dict[str, Any]:
    return {
        "weights": _bytes_per_device({name: tree for name, tree in state.items() if name != "optimizer"}),
        "optimizer": _bytes_per_device(state["optimizer"]),
        "jax": jax.__version__,
    }


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def measure(work: StepWork, storage: Storage) -> OwnSizes:
    functions = StepFunctions(
        work.recipe, work.vocab_size, build_mesh({}, jax.devices()[:1]), storage=storage
    )
    functions.check_own_code()
    return measure_own_sizes(work, functions)
