"""Compile the train step that a launch would run, and say what the compiler found. Needs `keep_offline`."""

import math
import sys
from typing import Any

import jax

from trainer.data.sources.storage import Storage
from trainer.kernels.fallback import Fallback
from trainer.planning import hlo
from trainer.planning.topology import absent_devices
from trainer.runtime import hardware
from trainer.runtime.cluster import Cluster, Membership
from trainer.sharding import build_mesh
from trainer.spec.errors import UserError, WorkError
from trainer.spec.estimates.workload import Workload
from trainer.training.step import StepFunctions


def compile_step(work: Workload, files_root: str | None = None) -> dict[str, Any]:
    devices = absent_devices(work.accelerator, work.slices)
    fallback = Fallback(devices[0], Cluster(Membership()), lambda line: print(line, file=sys.stderr))
    mesh = build_mesh(work.mesh, devices)
    functions = StepFunctions(
        work.recipe, work.vocab_size, mesh, storage=Storage(files_root), fallback=fallback
    )
    state = functions.abstract_state
    known = {
        "limit": devices[0].device_memory_bytes_limit,
        "weights": _bytes_per_device({name: tree for name, tree in state.items() if name != "optimizer"}),
        "optimizer": _bytes_per_device(state["optimizer"]),
        "jax": jax.__version__,
    }
    try:
        compiled = functions.compile_train_step()
        sampling = functions.compile_rollout().memory_analysis() if work.recipe.has_rollouts else None
    except UserError:
        raise
    except MemoryError:
        raise WorkError("The compile ran out of host memory.", hint="Free some, or pass --quick.") from None
    except Exception as error:  # JAX, Pallas and XLA each refuse in their own way.
        if hardware.is_out_of_device_memory(error):
            return known | {"fits": False, "peak": hardware.needed_bytes(error)}
        raise WorkError(
            f"The TPU compiler refused the step: {hardware.first_line(error)}",
            hint="If this names a kernel, try --set model.attention=reference or fewer rows on a device.",
        ) from None
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert text and memory  # noqa: PT018
    # Not the sum of arguments and temporaries, which can pass the limit for a step that fits.
    found = {"peak": memory.peak_memory_in_bytes, "traffic": hlo.traffic(text)}
    if sampling:  # It is given only the weights, and the rest of the state stays where it is.
        beside = _bytes_per_device(state) - _bytes_per_device(state["weights"])
        found["peak"] = max(memory.peak_memory_in_bytes, sampling.peak_memory_in_bytes + beside)
        if sampling.peak_memory_in_bytes + beside > known["limit"]:
            return known | {"fits": False, "peak": found["peak"]}
    return known | found | {"fits": True, "pallas_calls": hlo.kernel_names(text)}


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
