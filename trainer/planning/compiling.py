"""Compile a train step for a TPU (after `keep_offline`), or trace the user's own code for its sizes."""

import math
import sys
from typing import Any

import jax

from trainer.data.sources.storage import Storage
from trainer.kernels.fallback import Fallback
from trainer.models.adapters import merged, trainable
from trainer.models.stacks import only_stacks
from trainer.planning import hlo
from trainer.planning.offline import abstract_devices
from trainer.runtime import hardware
from trainer.runtime.cluster import Cluster, Membership
from trainer.sharding import build_mesh
from trainer.spec.errors import UserError, WorkError
from trainer.spec.estimates.workload import OwnSizes, StepWork, Workload
from trainer.training.step import StepFunctions


def compile_step(work: Workload, files_root: str | None = None) -> dict[str, Any]:
    devices = abstract_devices(work.accelerator, work.slices)
    fallback = Fallback(devices[0], Cluster(Membership()), lambda line: print(line, file=sys.stderr))
    mesh = build_mesh(work.mesh, devices)
    functions = StepFunctions(
        work.recipe, work.vocab_size, mesh, storage=Storage(files_root), fallback=fallback
    )
    state = functions.abstract_state
    report = {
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
    except Exception as error:  # JAX, Pallas and XLA each raise their own types of error.
        if hardware.is_out_of_device_memory(error):
            return report | {"fits": False, "peak": hardware.needed_bytes(error)}
        raise WorkError(
            f"The TPU compiler refused the step: {hardware.first_line(error)}",
            hint="If this names a kernel, try --set model.attention=reference or fewer rows on a device.",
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
    report |= {"peak": peak, "traffic": hlo.traffic(text)}
    return report | {"fits": True, "pallas_calls": hlo.kernel_names(text)}


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def measure(work: StepWork, storage: Storage) -> OwnSizes:
    recipe = work.recipe
    functions = StepFunctions(recipe, work.vocab_size, build_mesh({}, jax.devices()[:1]), storage=storage)
    functions.check_own_code()
    weights, state = functions.model.abstract, functions.abstract_state["optimizer"]
    sharded, replicated = (
        round(count / recipe.model.layers) for count in _words(only_stacks(merged(weights, None)))
    )
    trained = sum(_words(trainable(weights, recipe.lora)))
    moments, others = (count / trained if recipe.optimizer.factory else 0 for count in _words(state))
    return OwnSizes.from_layer(work.weights, sharded, replicated)._replace(
        moments=moments, replicated_state=others
    )


def _words(tree: Any) -> tuple[float, float]:
    """Return the total size of the sharded arrays and of the replicated ones, in words of four bytes."""
    leaves = jax.tree.leaves(tree)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    sharded = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves if any(leaf.sharding.spec))
    return sharded / 4, (total - sharded) / 4
