"""`podctl bench`, on one worker. All run it at once, since a pod's TPUs open only together."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from trainer.kernels.fallback import Fallback
from trainer.kernels.self_check import errors_at
from trainer.operations.timing import ALL_PALLAS, Scale, TimedStep, best_seconds, join, time_step, whole_pod
from trainer.runtime.cluster import Cluster
from trainer.sharding import build_mesh, count_slices
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.workload import StepWork
from trainer.spec.kernel_sizes import TOLERANCE
from trainer.spec.parallelism.mesh import AXES
from trainer.spec.recipe.step import StepSpec
from trainer.training.fallback_steps import StepsWithFallback

_PRODUCTS_IN_A_ROW = 8  # so that the time of a call does not count


def bench(platform: str, devices: int, send: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    cluster, scale = join(platform, devices), Scale.of(platform)
    everyone, own = jax.devices(), jax.local_devices()
    fallback = Fallback(own[0], cluster, lambda line: send({"progress": f"warning: {line}"}))
    found: dict[str, Any] = {"device_kind": own[0].device_kind, "precision": scale.precision}

    def train(spec: StepSpec, mesh: Mesh) -> tuple[TimedStep, float]:
        """With the model's FLOPs a second on each device."""
        vocab_size = spec.model.vocab_size or 0
        timed = time_step(spec, StepsWithFallback(fallback, spec, vocab_size, mesh), cluster)
        return timed, model_flops(StepWork(spec, vocab_size)) / mesh.size / timed.seconds

    send({"progress": "Checking the kernels."})
    errors = fallback.attempt(
        "The self-check", lambda: errors_at(fallback.sizes, scale.step_spec(1, **ALL_PALLAS))
    )
    found |= {"kernel_errors": errors, "kernels_agree": all(error <= TOLERANCE for error in errors.values())}
    send({"progress": "Multiplying matrices."})
    found["matmul_flops"] = min(_matmul_flops(device, scale, cluster) for device in own)
    send({"progress": "Timing collectives."})
    found["collective_bytes_per_second"] = dict(_bandwidths(everyone, scale, cluster)) if devices > 1 else {}
    send({"progress": "Training on one device of each worker."})
    alone = Mesh(np.reshape(own[:1], (1,) * len(AXES)), AXES, axis_types=(AxisType.Auto,) * len(AXES))
    timed, flops = train(scale.step_spec(1), alone)
    found["step_flops"] = flops
    if devices > 1:
        send({"progress": "Training on the whole pod."})
        timed, flops = train(spec := scale.step_spec(devices), whole_pod(spec))
    cluster.leave()
    return found | {"pod_step": timed._asdict(), "pod_step_flops": flops, "kernel_sizes": str(fallback.sizes)}


def _matmul_flops(device: Any, scale: Scale, cluster: Cluster) -> float:
    def multiply(matrix: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _PRODUCTS_IN_A_ROW, lambda _, product: product @ matrix, matrix)

    with jax.default_device(device):
        matrix = (
            jax.random.normal(jax.random.key(0), (scale.matrix,) * 2, scale.precision) / scale.matrix**0.5
        )
        compiled = jax.jit(multiply).lower(matrix).compile()
    return 2 * scale.matrix**3 * _PRODUCTS_IN_A_ROW / best_seconds(lambda: compiled(matrix), cluster)


def _bandwidths(devices: list[Any], scale: Scale, cluster: Cluster) -> Iterator[tuple[str, float]]:
    """What one device sends in a second, counted as `plan` counts it."""
    count = len(devices)
    mesh = build_mesh({"data": count_slices(devices), "fsdp": count // count_slices(devices)}, devices)
    spec, width = PartitionSpec(AXES), scale.collective_bytes // (4 * count)
    ones = jax.make_array_from_callback(
        (count * count, width), NamedSharding(mesh, spec), lambda _: np.ones((count, width), np.float32)
    )
    collectives: dict[str, tuple[int, Callable[[jax.Array], jax.Array]]] = {
        "all-gather": (1, lambda x: jax.lax.all_gather(x[0], AXES)),
        "all-reduce": (2, lambda x: jax.lax.psum(x, AXES)),
        "all-to-all": (1, lambda x: jax.lax.all_to_all(x, AXES, 0, 0)),
    }
    for name, (passes, collective) in collectives.items():
        mapped = jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        compiled = jax.jit(mapped).lower(ones).compile()
        seconds = best_seconds(functools.partial(compiled, ones), cluster)
        yield name, passes * 4 * width * (count - 1) / seconds
