"""The variants of a recipe that `plan` searches: its mesh, remat and accumulation, and its model's size."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import get_args

from trainer.spec.errors import RequestError
from trainer.spec.estimates.costs import estimate_traffic, roofline
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.workload import Workload
from trainer.spec.parallelism.mesh import AXES, ROW_AXES, size_of
from trainer.spec.recipe.model import Remat
from trainer.spec.recipe.step import Mesh

# The roofline takes every product to run at the peak, which a thin one does not.
_MIN_TOKENS_AT_PEAK = 1024
# Axes whose collectives hold up the layer's own work. A tie goes to the simpler mesh.
_WAITING_AXES = ("context", "tensor")
_WIDEST = 32_768
_DIM_PER_LAYER = 128  # as in Llama from 7b to 13b, and near that in most others


def meshes(work: Workload) -> Iterator[Workload]:
    """Yield the recipe on each mesh that suits it."""
    for sizes in _factorings(work.devices, len(AXES)):
        mesh = Mesh(**dict(zip(AXES, sizes, strict=True)))
        with contextlib.suppress(RequestError):
            candidate = work.changed({"mesh": mesh, "train.accumulation": 1})
            if candidate.mesh:
                yield candidate


def strategies_within(on_meshes: Iterable[Workload], budget: float) -> Iterator[Workload]:
    """For each mesh and remat, the least accumulation whose estimate is within `budget` bytes."""
    for work in on_meshes:
        if estimate_memory(work).state > budget:
            continue
        microbatches = _divisors(work.recipe.train.batch_size // size_of(work.mesh, ROW_AXES))
        for remat in get_args(Remat):
            tried = (
                work.changed({"model.remat": remat, "train.accumulation": count}) for count in microbatches
            )
            if fitting := next((one for one in tried if estimate_memory(one).total <= budget), None):
                yield fitting


def cheapest(on_meshes: Iterable[Workload], budget: float) -> Workload | None:
    return min(strategies_within(on_meshes, budget), key=_cost, default=None)


def _cost(work: Workload) -> float:
    """Seconds for a step if nothing overlapped."""
    seconds = roofline(work, estimate_traffic(work))
    seconds["compute"] *= max(_MIN_TOKENS_AT_PEAK / work.device_tokens, 1)
    return sum(seconds.values()) * (1 + 0.02 * (size_of(work.mesh, _WAITING_AXES).bit_length() - 1))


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
    """Round numbers, which many meshes divide."""
    dim = step = math.lcm(head_dim, 256)
    while dim <= max(_WIDEST, step):
        yield dim
        step *= 2 if dim == 8 * step and step < 2048 else 1
        dim += step


def _at_width(work: Workload, dim: int) -> Workload:
    """With the recipe's head size and proportions."""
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
