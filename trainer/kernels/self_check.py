"""Compare each Pallas kernel with its reference implementation on the real device, before it is trusted.

Training checks the calls that its recipe implies, gradients included, since its programs may come from the
compile cache untraced. Inference learns its shapes late, and checks the calls that each program traced.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from trainer.kernels.attention import AttentionKernel, reference_attention, visible_spans
from trainer.kernels.choice import KernelCall, Kernels, choose_kernels
from trainer.kernels.fallback import Fallback
from trainer.kernels.grouped_matmul import GroupedMatmul, Tiles, reference_grouped_matmul
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import WorkError
from trainer.spec.kernel_sizes import RELEASED, TOLERANCE, KernelSizes
from trainer.spec.parallelism.experts import grouped_rows
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.step import StepSpec

T = TypeVar("T")

_MOST_SCORES = 2**23  # for each head of the reference. Of a longer row, only some queries are compared.
_WIDEST_INNER, _WIDEST_OUTER = 2048, 6144
_TRAINING_HINT = "Nothing was trained. Pass --set {key}=reference, and please report this."
_INFERENCE_HINT = (
    "Its results were not used. Give `eval` or `generate` --platform cpu, or resume a run with "
    "--set {key}=reference, and please report this."
)


def measure_errors(sizes: KernelSizes, recipe: StepSpec) -> dict[str, float]:
    """Measure the error of each Pallas kernel that the recipe uses on this device.

    The result's keys are those in `model`, and whole recipe keys for the kernels of a frozen model.
    """
    device, model = jax.local_devices()[0], recipe.model
    calls = _training_calls(recipe, model, device, has_rollouts=recipe.has_rollouts)
    errors = kernel_errors(choose_kernels(model, device, sizes), model, calls)
    if sizes.fuses_backward and "attention" in errors:
        # Check the unfused backward pass too, which the run uses if a chip's cores cannot share its rows.
        split = choose_kernels(model, device, replace(sizes, fuses_backward=False))
        error = kernel_errors(split, model, calls[:1])["attention"]
        errors["attention"] = float(np.maximum(errors["attention"], error))
    for path, frozen in recipe.frozen_models_by_key.items():
        calls = _training_calls(recipe, frozen, device, has_rollouts=False)
        forward = kernel_errors(choose_kernels(frozen, device, sizes), frozen, calls, has_gradients=False)
        errors |= {dotted((*path, key)): error for key, error in forward.items()}
    return errors


def _training_calls(recipe: StepSpec, model: Model, device: Any, *, has_rollouts: bool) -> list[KernelCall]:
    """Attention on a whole row comes first. Rollouts also read a prompt, and then one token at a time."""
    dtype, row = recipe.train.precision, recipe.row_length
    lengths, loads = ([row, recipe.input_length], [1, row]) if has_rollouts else ([row], [row])
    tiles = dict.fromkeys(grouped_rows(load, 1)[0] for load in loads)
    calls = [
        *(KernelCall("attention", dtype, (length, 2)) for length in lengths),
        *(KernelCall("grouped_matmul", dtype, (tile, model.dim, model.ffn_dim)) for tile in tiles),
    ]
    return [call for call in calls if model.kernel_names(device.platform).get(call.key) == "pallas"]


def check_errors(errors: dict[str, float], hint: str = _TRAINING_HINT) -> list[str]:
    """Raise if a kernel's error is too large. Otherwise return a line of the log for each kernel."""
    lines = []
    for key, error in errors.items():
        owner, _, kernel = key.rpartition(".")
        name = f"Pallas {kernel.replace('_', ' ')} kernel" + (f" of {owner}" if owner else "")
        if not error <= TOLERANCE:  # This also catches NaN.
            raise WorkError(
                f"The {name} differs from the reference implementation on this "
                f"{jax.local_devices()[0].device_kind}: the error is {error:.2g}, above {TOLERANCE}.",
                hint=hint.format(key=f"{owner or 'model'}.{kernel}"),
            )
        lines.append(f"the {name} matches the reference implementation to {error:.1e}")
    return lines


class InferenceCheck:
    """Builds a model's programs for inference. Every process must make the same calls in the same order."""

    def __init__(
        self, model: Model, kernels: Kernels, device: Any, cluster: Cluster, warn: Callable[[str], None]
    ) -> None:
        self._model, self._kernels, self._device, self._cluster = model, kernels, device, cluster
        self._warn, self._passed = warn, set[tuple[KernelSizes, KernelCall]]()

    def attempt(self, build: Callable[[], T]) -> T:
        """Call `build`, and check the kernels that it traced. If either fails, fall back as training does."""
        warnings = list[str]()
        fallback = Fallback(self._device, self._cluster, warnings.append)

        def build_and_check() -> tuple[T, list[KernelCall], dict[str, float]]:
            built, sizes = build(), fallback.sizes
            calls = sorted(call for call in self._kernels.traced if (sizes, call) not in self._passed)
            errors = kernel_errors(self._kernels, self._model, calls, has_gradients=False)
            if sizes != RELEASED:
                check_errors(errors)
            return built, calls, errors

        built, calls, errors = fallback.attempt("Inference", build_and_check)
        # All processes must raise together, since a run goes on training after its eval has failed.
        for process_errors in self._cluster.gather(errors):
            check_errors(process_errors, _INFERENCE_HINT)
        self._passed |= {(fallback.sizes, call) for call in calls}
        for line in warnings:
            self._warn(line)
        return built


def kernel_errors(
    kernels: Kernels, model: Model, calls: Iterable[KernelCall], *, has_gradients: bool = True
) -> dict[str, float]:
    """Return the largest error of each kernel over its calls."""
    errors = dict[str, float]()
    for key, dtype, shape in calls:
        pair: list[Callable[..., Array]]
        shapes: list[tuple[int, ...]]
        if key == "attention":
            pair = _attention_pair(kernels.attention, _spans(*shape, window=model.sliding_window))
            heads = min(model.heads // model.kv_heads, 2) * 2
            shapes = [(1, shape[0], count, model.head_dim) for count in (heads, 2, 2)]
        else:
            both = (kernels.grouped_matmul, reference_grouped_matmul)
            pair = [functools.partial(_with_an_idle_group, kernel) for kernel in both]
            tile, inner, outer = shape[0], min(shape[1], _WIDEST_INNER), min(shape[2], _WIDEST_OUTER)
            shapes = [(4 * tile, inner), (3, inner, outer)]
        errors[key] = float(np.maximum(errors.get(key, 0), _error(pair, shapes, dtype, has_gradients)))
    return errors


def _spans(length: int, columns: int, *, window: int | None) -> Array:
    """Lay out three documents. With 4 columns, the end of the longest one does not see its middle."""
    places = np.arange(length)
    spans = visible_spans(jnp.asarray(np.digitize(places, [length // 7, length * 5 // 8])[None]), window)
    gap = np.where((length // 2 <= places)[:, None], [length // 3, length // 2], 0)
    return jnp.concatenate([spans, gap[None]], axis=-1)[..., :columns]


def _attention_pair(kernel: AttentionKernel, spans: Array) -> list[Callable[..., Array]]:
    """The kernel takes the whole row, so that it is cut into the same blocks and chunks as in earnest."""
    length = spans.shape[1]
    compared = np.linspace(0, length - 1, min(length, max(_MOST_SCORES // length, 1))).round().astype(int)
    return [
        lambda q, k, v: kernel(q, k, v, spans)[:, compared],
        lambda q, k, v: reference_attention(q[:, compared], k, v, spans[:, compared]),
    ]


def _with_an_idle_group(multiply: GroupedMatmul, x: Array, matrices: Array) -> Array:
    return multiply(x, matrices, Tiles(jnp.array([0, 0, 0, 2]), jnp.array(4)))


def _error(pair: list[Any], shapes: list[Any], dtype: str, has_gradients: bool) -> float:
    kernel, reference = pair
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes]
    actual = _outputs(kernel, inputs, has_gradients)
    with jax.default_matmul_precision("highest"):
        expected = _outputs(reference, [array.astype(np.float32) for array in inputs], has_gradients)
    # A row of one token has no gradient to its query, hence the floor.
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.maximum(np.linalg.norm(b), 1) for a, b in pairs]))


def _outputs(function: Callable[..., Array], inputs: list[Any], has_gradients: bool) -> list[Any]:
    @jax.jit
    def run(*inputs: Array) -> list[Array]:
        if not has_gradients:
            return [function(*inputs)]
        result, pull_back = jax.vjp(function, *inputs)
        uneven = jnp.sin(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape)
        return [result, *pull_back(uneven.astype(jnp.bfloat16).astype(result.dtype))]

    return [np.asarray(array, np.float32) for array in run(*inputs)]
