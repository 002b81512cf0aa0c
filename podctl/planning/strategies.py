"""Parallelism strategies for a recipe: mesh, remat and accumulation. None changes what is learned."""

import contextlib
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


def meshes(work: Workload) -> Iterator[Workload]:
    """The recipe on each mesh that suits it."""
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
