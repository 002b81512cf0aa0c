"""The variants of a recipe that `plan` searches: its mesh, remat and accumulation, and its model's size."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import get_args

from trainer.spec.errors import RequestError
from trainer.spec.estimates.costs import roofline
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.traffic import estimate_traffic
from trainer.spec.estimates.workload import Workload
from trainer.spec.parallelism.mesh import AXES, ROW_AXES, size_of
from trainer.spec.recipe.model import Remat
from trainer.spec.recipe.step import Mesh

# The roofline assumes that every matmul runs at peak speed, but one with fewer tokens than this does not.
_MIN_TOKENS_AT_PEAK = 1024
# The collectives of these axes block a layer's compute. A small penalty breaks ties towards simpler meshes.
_BLOCKING_AXES = ("context", "tensor")
_WIDEST = 32_768
_DIM_PER_LAYER = 128  # Llama 7B and 13B have this ratio, and most other models are near it.


def meshes(work: Workload) -> Iterator[Workload]:
    """Yield the recipe on each mesh that suits it."""
    for sizes in _factorings(work.devices, len(AXES)):
        mesh = Mesh(**dict(zip(AXES, sizes, strict=True)))
        with contextlib.suppress(RequestError):
            candidate = work.changed({"mesh": mesh, "train.accumulation": 1})
            if candidate.mesh:
                yield candidate


def strategies_within(on_meshes: Iterable[Workload], budget: float) -> Iterator[Workload]:
    """Yield each mesh and remat, with the least accumulation whose estimate fits in `budget` bytes."""
    for work in on_meshes:
        if estimate_memory(work).state > budget:
            continue
        microbatches = _divisors(work.recipe.train.batch_size // size_of(work.mesh, ROW_AXES))
        for remat in get_args(Remat):
            for count in microbatches:
                candidate = work.changed({"model.remat": remat, "train.accumulation": count})
                if estimate_memory(candidate).total <= budget:
                    yield candidate
                    break


def cheapest(on_meshes: Iterable[Workload], budget: float) -> Workload | None:
    return min(strategies_within(on_meshes, budget), key=_cost, default=None)


def _cost(work: Workload) -> float:
    """Estimate a step's seconds, assuming that compute, memory and network never overlap."""
    seconds = roofline(work, estimate_traffic(work))
    seconds["compute"] *= max(_MIN_TOKENS_AT_PEAK / work.device_tokens, 1)
    return sum(seconds.values()) * (1 + 0.02 * (size_of(work.mesh, _BLOCKING_AXES).bit_length() - 1))


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in _divisors(number):
        yield from ((first, *rest) for rest in _factorings(number // first, count - 1))


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def size_series(work: Workload) -> list[Workload]:
    """List models like the recipe's, from the smallest up. Each width gains layers up to the next one."""
    widths = [_at_width(work, dim) for dim in _widths(work.recipe.model.head_dim)]
    models = []
    for candidate, wider in itertools.pairwise(widths):
        while candidate.parameters < wider.parameters:
            models.append(candidate)
            candidate = candidate.changed({"model.layers": candidate.recipe.model.layers + 1})
    return models + widths[-1:]


def _widths(head_dim: int) -> Iterator[int]:
    """Yield round widths, which many meshes divide."""
    dim = step = math.lcm(head_dim, 256)
    while dim <= max(_WIDEST, step):
        yield dim
        if dim == 8 * step and step < 2048:
            step *= 2
        dim += step


def _at_width(work: Workload, dim: int) -> Workload:
    """Scale the model to the width `dim`, keeping its head size and its proportions."""
    model = work.recipe.model
    heads = dim // model.head_dim
    max_kv_heads = max(heads * model.kv_heads // model.heads, 1) if model.kv_heads > 1 else 1
    sizes = {
        "dim": dim,
        "given_head_dim": None,
        "layers": dim // _DIM_PER_LAYER,
        "heads": heads,
        "kv_heads": max(count for count in range(1, max_kv_heads + 1) if heads % count == 0),
        "ffn_dim": max(round(dim * model.ffn_dim / model.dim / 256), 1) * 256,
    }
    return work.changed({f"model.{key}": size for key, size in sizes.items()})
