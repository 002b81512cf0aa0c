"""`podctl bench --tune`, on one worker: check and time the sizes and flags that the control node names."""

import importlib.metadata
import platform as python
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.kernels.attention import visible_spans
from trainer.kernels.choice import Kernels, choose_kernels
from trainer.kernels.fallback import sizes_in_use
from trainer.kernels.grouped_matmul import Tiles
from trainer.kernels.self_check import errors_at
from trainer.operations.timing import ALL_PALLAS, Scale, best_seconds, join, time_step, whole_pod
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.out_of_memory import first_line
from trainer.spec.kernel_sizes import KernelSizes, parse_sizes
from trainer.spec.parallelism.experts import TILES_IN_MEAN_LOAD, grouped_rows
from trainer.spec.recipe.step import StepSpec
from trainer.training.step import StepFunctions

_SHORTEST_ROW = 512  # In a shorter one, the candidates' blocks would all be the same.
_ROWS_ON_A_TPU = 16  # so that the time of a call does not count

Case = tuple[Callable[..., jax.Array], list[tuple[int, ...]]]  # a function, and its inputs' shapes


def try_kernels(platform: str, devices: int, candidates: list[list[str]]) -> Iterator[dict[str, Any]]:
    """Messages: `versions`, and for each kernel and its sizes a `trial`, with what each worker found."""
    cluster, scale = join(platform, devices), Scale.of(platform)
    scale = scale._replace(length=max(scale.length, _SHORTEST_ROW))
    yield {"versions": _versions(platform)}
    for kernel, text in candidates:
        spec = scale.step_spec(
            1, experts=2, **{"attention": "reference", "grouped_matmul": "reference"} | {kernel: "pallas"}
        )
        try:
            found = _try_kernel(kernel, parse_sizes(text, None), spec)
        except Exception as error:  # JAX, Pallas and XLA each refuse in their own way.
            found = {"refusal": first_line(error) or type(error).__name__}
        yield {"trial": cluster.gather(found)}
    cluster.leave()
    yield {"summary": {}}


def try_step(platform: str, devices: int) -> dict[str, Any]:
    """With the flags and the sizes that this process was started with."""
    cluster, scale = join(platform, devices), Scale.of(platform)
    errors = errors_at(sizes_in_use(jax.local_devices()[0]), scale.step_spec(1, **ALL_PALLAS))
    spec = scale.step_spec(devices)
    timed = time_step(spec, StepFunctions(spec, spec.model.vocab_size or 0, whole_pod(spec)), cluster)
    cluster.leave()
    return {"kernel_errors": errors, "pod_step": timed._asdict()}


def _versions(platform: str) -> dict[str, str]:
    packages = ["jax", "jaxlib"] + ["libtpu"] * (platform == "tpu")
    return {"python": python.python_version()} | {name: importlib.metadata.version(name) for name in packages}


def _try_kernel(kernel: str, sizes: KernelSizes, spec: StepSpec) -> dict[str, Any]:
    errors, kernels = errors_at(sizes, spec), choose_kernels(spec.model, jax.local_devices()[0], sizes)
    cases = _attention_cases(kernels, spec) if kernel == "attention" else _matmul_cases(kernels, spec)
    return {"kernel_errors": errors, "seconds": sum(_seconds(case, spec.train.precision) for case in cases)}


def _attention_cases(kernels: Kernels, spec: StepSpec) -> list[Case]:
    """Half of the rows are one document, which favours large blocks. The others hold five."""
    model, length = spec.model, spec.row_length
    rows = _ROWS_ON_A_TPU if jax.default_backend() == "tpu" else spec.train.batch_size
    documents = np.where(np.arange(rows) % 2, 5, 1)[:, None]
    spans = visible_spans(jnp.asarray(np.arange(length) * documents // length), None)
    shapes: list[tuple[int, ...]] = [(rows, length, model.heads, model.head_dim)] * 3
    return [(lambda q, k, v: kernels.attention(q, k, v, spans), shapes)]


def _matmul_cases(kernels: Kernels, spec: StepSpec) -> list[Case]:
    """Wide experts, and those of a quarter of the width."""
    model, (tile, _) = spec.model, grouped_rows(spec.row_length, 1)
    count = model.dim // 256
    groups = jnp.arange(count).repeat(TILES_IN_MEAN_LOAD)

    def multiply(x: jax.Array, matrices: jax.Array) -> jax.Array:
        return kernels.grouped_matmul(x, matrices, Tiles(groups, jnp.array(len(groups))))

    widths = model.ffn_dim, model.ffn_dim // 4
    return [(multiply, [(len(groups) * tile, model.dim), (count, model.dim, width)]) for width in widths]


def _seconds(case: Case, precision: str) -> float:
    """Of both passes, on this worker's first device."""
    function, shapes = case

    @jax.jit
    def both_passes(*inputs: jax.Array) -> Any:
        result, pull_back = jax.vjp(function, *inputs)
        return pull_back(result)

    rng = np.random.default_rng(0)
    inputs = [jnp.asarray(rng.standard_normal(shape, np.float32), precision) for shape in shapes]
    return best_seconds(lambda: both_passes(*inputs), Cluster(Membership()))
