"""One worker's part of `podctl bench`. All workers run it at once, since a pod's TPUs only open together."""

import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from trainer.data.stream.batch import FIELDS
from trainer.kernels.attention import visible_spans
from trainer.kernels.choice import Kernels, choose_kernels
from trainer.kernels.fallback import Fallback, sizes_in_use
from trainer.kernels.grouped_matmul import Tiles
from trainer.kernels.self_check import measure_errors
from trainer.runtime import hardware
from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
from trainer.runtime.hardware import first_line
from trainer.sharding import build_mesh, count_slices
from trainer.spec import operations
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.workload import StepWork
from trainer.spec.kernel_sizes import TOLERANCE, KernelSizes, parse_sizes
from trainer.spec.operations import (
    BenchResult,
    Context,
    KernelMeasurement,
    StepMeasurement,
    TimedStep,
    implements,
)
from trainer.spec.parallelism.experts import TILES_IN_MEAN_LOAD, grouped_rows
from trainer.spec.parallelism.mesh import AXES, mesh_shape
from trainer.spec.recipe.step import StepSpec
from trainer.training.placement import place_votes
from trainer.training.step import StepFunctions, Votes

_TIMINGS = 5
_PRODUCTS_IN_A_ROW = 8  # enough to make the overhead of a call negligible
_ALL_PALLAS = {"experts": 2, "attention": "pallas", "grouped_matmul": "pallas"}
_SHORTEST_ROW = 512  # In a shorter one, the candidates' blocks would all be the same.
_ROWS_ON_A_TPU = 16  # enough to make the overhead of a call negligible

Case = tuple[Callable[..., jax.Array], list[tuple[int, ...]]]  # a function, and its inputs' shapes


class Scale(NamedTuple):
    precision: str
    matrix: int
    collective_bytes: int  # on each device
    dim: int
    layers: int
    length: int
    rows: int  # on each device

    def step_spec(self, devices: int, **options: Any) -> StepSpec:
        model = {"dim": self.dim, "layers": self.layers, "heads": self.dim // 128, "vocab_size": 4 * self.dim}
        return StepSpec.model_validate(
            {
                "model": model | {"ffn_dim": self.dim * 11 // 4, "remat": "dots", **options},
                "data": {"sequence_length": self.length, "lanes": 1},
                "train": {"batch_size": self.rows * devices, "precision": self.precision},
            }
        )


_CPU_SCALE = Scale("float32", 768, 4 << 20, 256, 1, 128, 2)
_ACCELERATOR_SCALE = Scale("bfloat16", 8192, 128 << 20, 2048, 4, 2048, 2)  # to fit the 8 GiB of a v2 core


def _join_pod(context: Context) -> tuple[Cluster, Scale]:
    assert context.platform
    hardware.choose_platform(context.platform)
    cluster = Cluster(Membership.from_environment())
    hardware.find_devices(context.platform, context.devices)
    keep_programs_identical(context.platform)
    return cluster, _CPU_SCALE if context.platform == "cpu" else _ACCELERATOR_SCALE


def _whole_pod(spec: StepSpec) -> Mesh:
    devices = jax.devices()
    return build_mesh(mesh_shape(spec, len(devices), count_slices(devices)), devices)


def _best_seconds(work: Callable[[], Any], cluster: Cluster) -> float:
    """`work` must already be compiled, since CPU collectives wait only seconds for a late host."""
    seconds = []
    for _ in range(1 + _TIMINGS):
        cluster.wait_for_all()
        began = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


def _time_step(spec: StepSpec, functions: StepFunctions, cluster: Cluster) -> TimedStep:
    """Time a train step on a batch in which every row is one document."""
    shape, metrics = (spec.train.batch_size, spec.row_length), []
    step, state = functions.compile_train_step(), functions.create_state()
    positions = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
    fields = dict.fromkeys(FIELDS, positions % functions.model.vocab_size) | {
        "segments": np.ones_like(positions),
        "positions": positions,
    }
    batch = {
        name: jax.make_array_from_callback(shape, functions.batch_sharding, rows.__getitem__)
        for name, rows in fields.items()
    }
    votes = place_votes(Votes(False, True), functions.votes_sharding)

    def train() -> Any:
        nonlocal state
        state, step_metrics = step(state, batch, np.float32(1e-4), votes)
        metrics.append(step_metrics)
        return state

    seconds = _best_seconds(train, cluster)
    return TimedStep(
        seconds=seconds,
        first_gradient_norm=float(metrics[0]["gradient_norm"]),
        last_loss=float(metrics[-1]["loss"]),
    )


@implements(operations.bench)
def bench(context: Context) -> BenchResult:
    cluster, scale = _join_pod(context)
    send, devices = context.send, context.devices
    local_devices = jax.local_devices()
    fallback = Fallback(local_devices[0], cluster, lambda line: send({"progress": f"warning: {line}"}))

    def train(spec: StepSpec, mesh: Mesh) -> tuple[TimedStep, float]:
        """Return the step's timing, and the model FLOPs per second on each device."""
        vocab_size = spec.model.vocab_size or 0
        timed = _time_step(spec, StepFunctions(spec, vocab_size, mesh, fallback=fallback), cluster)
        return timed, model_flops(StepWork(spec, vocab_size)) / mesh.size / timed["seconds"]

    send({"progress": "Checking the kernels."})
    errors = fallback.attempt(
        "The self-check", lambda: measure_errors(fallback.sizes, scale.step_spec(1, **_ALL_PALLAS))
    )
    send({"progress": "Multiplying matrices."})
    matmul_flops = min(_matmul_flops(device, scale, cluster) for device in local_devices)
    send({"progress": "Timing collectives."})
    bandwidths = dict(_bandwidths(jax.devices(), scale, cluster)) if devices > 1 else {}
    send({"progress": "Training on one device of each worker."})
    alone = Mesh(
        np.reshape(local_devices[:1], (1,) * len(AXES)), AXES, axis_types=(AxisType.Auto,) * len(AXES)
    )
    pod_step, step_flops = train(scale.step_spec(1), alone)
    pod_step_flops = step_flops
    if devices > 1:
        send({"progress": "Training on the whole pod."})
        spec = scale.step_spec(devices)
        pod_step, pod_step_flops = train(spec, _whole_pod(spec))
    cluster.leave()
    return BenchResult(
        device_kind=local_devices[0].device_kind,
        precision=scale.precision,
        kernel_sizes=str(fallback.sizes),
        kernel_errors=errors,
        kernels_agree=all(error <= TOLERANCE for error in errors.values()),
        matmul_flops=matmul_flops,
        collective_bytes_per_second=bandwidths,
        step_flops=step_flops,
        pod_step=pod_step,
        pod_step_flops=pod_step_flops,
    )


def _matmul_flops(device: Any, scale: Scale, cluster: Cluster) -> float:
    def multiply(matrix: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _PRODUCTS_IN_A_ROW, lambda _, product: product @ matrix, matrix)

    with jax.default_device(device):
        matrix = (
            jax.random.normal(jax.random.key(0), (scale.matrix,) * 2, scale.precision) / scale.matrix**0.5
        )
        compiled = jax.jit(multiply).lower(matrix).compile()
    return 2 * scale.matrix**3 * _PRODUCTS_IN_A_ROW / _best_seconds(lambda: compiled(matrix), cluster)


def _bandwidths(devices: list[Any], scale: Scale, cluster: Cluster) -> Iterator[tuple[str, float]]:
    """Yield each collective's bytes sent per device and second, counted as `plan` counts them."""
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
        seconds = _best_seconds(functools.partial(compiled, ones), cluster)
        yield name, passes * 4 * width * (count - 1) / seconds


@implements(operations.try_kernels)
def try_kernels(context: Context, candidates: list[tuple[str, str]]) -> None:
    cluster, scale = _join_pod(context)
    scale = scale._replace(length=max(scale.length, _SHORTEST_ROW))
    packages = ["jax", "jaxlib", "libtpu"] if context.platform == "tpu" else ["jax", "jaxlib"]
    versions = {name: importlib.metadata.version(name) for name in packages}
    context.send({"versions": {"python": platform.python_version(), **versions}})
    for kernel, text in candidates:
        spec = scale.step_spec(
            1, experts=2, **{"attention": "reference", "grouped_matmul": "reference"} | {kernel: "pallas"}
        )
        try:
            result = _try_kernel(kernel, parse_sizes(text, None), spec)
        except Exception as error:  # JAX, Pallas and XLA each refuse in their own way.
            result = {"refusal": first_line(error) or type(error).__name__}
        context.send({"measurement": cluster.gather(result)})
    cluster.leave()


@implements(operations.try_step)
def try_step(context: Context) -> StepMeasurement:
    cluster, scale = _join_pod(context)
    errors = measure_errors(sizes_in_use(jax.local_devices()[0]), scale.step_spec(1, **_ALL_PALLAS))
    spec = scale.step_spec(context.devices)
    timed = _time_step(spec, StepFunctions(spec, spec.model.vocab_size or 0, _whole_pod(spec)), cluster)
    cluster.leave()
    return {"kernel_errors": errors, "pod_step": timed}


def _try_kernel(kernel: str, sizes: KernelSizes, spec: StepSpec) -> KernelMeasurement:
    errors, kernels = measure_errors(sizes, spec), choose_kernels(spec.model, jax.local_devices()[0], sizes)
    cases = _attention_cases(kernels, spec) if kernel == "attention" else _matmul_cases(kernels, spec)
    return {
        "kernel_errors": errors,
        "seconds": sum(_time_both_passes(case, spec.train.precision) for case in cases),
    }


def _attention_cases(kernels: Kernels, spec: StepSpec) -> list[Case]:
    """Half of the rows are one document, which favours large blocks. The others hold five."""
    model, length = spec.model, spec.row_length
    rows = _ROWS_ON_A_TPU if jax.default_backend() == "tpu" else spec.train.batch_size
    documents = np.where(np.arange(rows) % 2, 5, 1)[:, None]
    spans = visible_spans(jnp.asarray(np.arange(length) * documents // length), None)
    shapes: list[tuple[int, ...]] = [(rows, length, model.heads, model.head_dim)] * 3
    return [(lambda q, k, v: kernels.attention(q, k, v, spans), shapes)]


def _matmul_cases(kernels: Kernels, spec: StepSpec) -> list[Case]:
    """Return one case with wide experts, and one with experts a quarter as wide."""
    model = spec.model
    tile, _ = grouped_rows(spec.row_length, 1)
    count = model.dim // 256
    groups = jnp.arange(count).repeat(TILES_IN_MEAN_LOAD)

    def multiply(x: jax.Array, matrices: jax.Array) -> jax.Array:
        return kernels.grouped_matmul(x, matrices, Tiles(groups, jnp.array(len(groups))))

    widths = model.ffn_dim, model.ffn_dim // 4
    return [(multiply, [(len(groups) * tile, model.dim), (count, model.dim, width)]) for width in widths]


def _time_both_passes(case: Case, precision: str) -> float:
    """Time the forward and backward passes on this worker's first device."""
    function, shapes = case

    @jax.jit
    def both_passes(*inputs: jax.Array) -> Any:
        result, pull_back = jax.vjp(function, *inputs)
        return pull_back(result)

    rng = np.random.default_rng(0)
    inputs = [jnp.asarray(rng.standard_normal(shape, np.float32), precision) for shape in shapes]
    return _best_seconds(lambda: both_passes(*inputs), Cluster(Membership()))
