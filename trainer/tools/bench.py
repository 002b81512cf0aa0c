"""`podctl bench`, on one worker. All run it at once, since a pod's TPUs open only together."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from trainer.data.stream.batch import FIELDS
from trainer.kernels.choice import choose_kernels
from trainer.kernels.self_check import TOLERANCE, kernel_errors
from trainer.runtime import preflight
from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
from trainer.sharding import build_mesh, count_slices
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.workload import StepWork
from trainer.spec.parallelism.mesh import AXES, mesh_shape
from trainer.spec.recipe.step import StepSpec
from trainer.training.placement import place_votes
from trainer.training.step import StepFunctions, Votes

_TIMINGS = 5
_PRODUCTS_IN_A_ROW = 8  # so that the time of a call does not count


class _Sizes(NamedTuple):
    precision: str
    matrix: int
    collective_bytes: int  # on each device
    dim: int
    layers: int
    length: int
    rows: int  # on each device


# The first is meant to fit the 8 GiB of a v2 core.
_ON_ACCELERATORS = _Sizes("bfloat16", 8192, 128 << 20, 2048, 4, 2048, 2)
_ON_CPUS = _Sizes("float32", 768, 4 << 20, 256, 1, 128, 2)


def bench(platform: str, devices: int) -> Iterator[dict[str, Any]]:
    """Messages: `progress`, and a `summary`."""
    preflight.choose_platform(platform)
    cluster = Cluster(Membership.from_environment())
    everyone, own = preflight.find_devices(platform, devices), jax.local_devices()
    keep_programs_identical(platform)
    sizes = _ON_CPUS if platform == "cpu" else _ON_ACCELERATORS
    found: dict[str, Any] = {"device_kind": own[0].device_kind, "precision": sizes.precision}

    yield {"progress": "Checking the kernels."}
    spec = _step_spec(sizes, 1, experts=2, attention="pallas", grouped_matmul="pallas")
    found["kernel_errors"] = errors = dict(kernel_errors(choose_kernels(spec.model, own[0]), spec))
    found["kernels_agree"] = all(error <= TOLERANCE for error in errors.values())
    yield {"progress": "Multiplying matrices."}
    found["matmul_flops"] = min(_matmul_flops(device, sizes, cluster) for device in own)
    yield {"progress": "Timing collectives."}
    found["collective_bytes_per_second"] = dict(_bandwidths(everyone, sizes, cluster)) if devices > 1 else {}
    yield {"progress": "Training on one device of each worker."}
    alone = Mesh(np.reshape(own[:1], (1,) * len(AXES)), AXES, axis_types=(AxisType.Auto,) * len(AXES))
    found["step_flops"] = _step_flops(_step_spec(sizes, 1), alone, cluster)
    yield {"progress": "Training on the whole pod."}
    spec = _step_spec(sizes, devices)
    whole = build_mesh(mesh_shape(spec, devices, count_slices(everyone)), everyone)
    found["pod_step_flops"] = _step_flops(spec, whole, cluster) if devices > 1 else found["step_flops"]
    cluster.leave()
    yield {"summary": found}


def _step_spec(sizes: _Sizes, devices: int, **options: Any) -> StepSpec:
    model = {"dim": sizes.dim, "layers": sizes.layers, "heads": sizes.dim // 128, "vocab_size": 4 * sizes.dim}
    return StepSpec.model_validate(
        {
            "model": model | {"ffn_dim": sizes.dim * 11 // 4, "remat": "dots", **options},
            "data": {"sequence_length": sizes.length, "lanes": 1},
            "train": {"batch_size": sizes.rows * devices, "precision": sizes.precision},
        }
    )


def _best_seconds(work: Callable[[], Any], cluster: Cluster) -> float:
    """`work` has been compiled, since CPU collectives give a late host only seconds."""
    seconds = []
    for _ in range(1 + _TIMINGS):
        cluster.wait_for_all()
        began = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


def _matmul_flops(device: Any, sizes: _Sizes, cluster: Cluster) -> float:
    def multiply(matrix: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _PRODUCTS_IN_A_ROW, lambda _, product: product @ matrix, matrix)

    with jax.default_device(device):
        matrix = (
            jax.random.normal(jax.random.key(0), (sizes.matrix,) * 2, sizes.precision) / sizes.matrix**0.5
        )
        compiled = jax.jit(multiply).lower(matrix).compile()
    return 2 * sizes.matrix**3 * _PRODUCTS_IN_A_ROW / _best_seconds(lambda: compiled(matrix), cluster)


def _bandwidths(devices: list[Any], sizes: _Sizes, cluster: Cluster) -> Iterator[tuple[str, float]]:
    """What one device sends in a second, counted as `plan` counts it."""
    count = len(devices)
    mesh = build_mesh({"data": count_slices(devices), "fsdp": count // count_slices(devices)}, devices)
    spec, width = PartitionSpec(AXES), sizes.collective_bytes // (4 * count)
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
        seconds = _best_seconds(functools.partial(compiled, ones), cluster)
        yield name, passes * 4 * width * (count - 1) / seconds


def _step_flops(spec: StepSpec, mesh: Mesh, cluster: Cluster) -> float:
    """The model's FLOPs a second on each device. Every row is one document."""
    vocab_size, shape = spec.model.vocab_size or 0, (spec.train.batch_size, spec.row_length)
    functions = StepFunctions(spec, vocab_size, mesh)
    step, state = functions.compile_train_step(), functions.create_state()
    places = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
    fields = dict.fromkeys(FIELDS, places % vocab_size) | {
        "segments": np.ones_like(places),
        "positions": places,
    }
    batch = {
        name: jax.make_array_from_callback(shape, functions.batch_sharding, rows.__getitem__)
        for name, rows in fields.items()
    }
    votes = place_votes(Votes(False, True), functions.votes_sharding)

    def train() -> Any:
        nonlocal state
        state, _ = step(state, batch, np.float32(1e-4), votes)
        return state

    flops = model_flops(StepWork(spec, vocab_size))
    return flops / mesh.size / _best_seconds(train, cluster)
