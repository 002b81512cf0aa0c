"""Estimate the bytes that a step's collectives send, and the load that they put on the busiest link."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from trainer.spec.estimates.workload import Workload
from trainer.spec.parallelism.experts import exchange_sizes
from trainer.spec.parallelism.mesh import AXES, WEIGHT_AXES, size_of
from trainer.spec.parallelism.remat import KEPT
from trainer.spec.parallelism.torus import Torus, link_loads, place, slice_torus

BETWEEN_SLICES = "between-slices"
_EXPERT_WEIGHT_AXES = ("fsdp", "context")


class Collective(NamedTuple):
    kind: str  # all-gather, reduce-scatter, all-reduce, all-to-all or collective-permute
    axes: tuple[str, ...]  # The mesh axes that it spans, in the order of `AXES`. It is empty if not known.


Traffic = Mapping[Collective, int]  # the bytes that one device sends in a step, if each collective is a ring


class _Tally:
    """Add up the collectives of a step. Axes of size 1 are left out of the keys."""

    def __init__(self, work: Workload) -> None:
        self._mesh = work.mesh
        self.sent: Counter[Collective] = Counter()

    def add(self, kind: str, axes: tuple[str, ...], size: float) -> None:
        """Count a collective whose array, when it is whole on a device, has `size` bytes."""
        if size and (share := _sent_share(kind, size_of(self._mesh, axes))):
            spanned = tuple(axis for axis in axes if self._mesh[axis] > 1)
            self.sent[Collective(kind, spanned)] += round(size * share * (2 if kind == "all-reduce" else 1))


def estimate_traffic(work: Workload) -> Traffic:
    """Return what the train step sends."""
    model, mesh, weights, item = work.recipe.model, work.mesh, work.weights, work.item_bytes
    layers, tensor, expert = model.layers, mesh["tensor"], mesh["expert"]
    microbatches, kept = work.recipe.train.accumulation, KEPT[model.remat]
    streams = microbatches * layers * work.device_tokens * model.dim * item
    tally = _Tally(work)
    multiplied = (layers * (weights.dense + weights.router) + weights.table) * item / tensor
    for size, gathers, axes in (
        (multiplied, 2, WEIGHT_AXES),
        (weights.table * item / tensor, 1, WEIGHT_AXES),
        (layers * weights.experts * item / (tensor * expert), 2, _EXPERT_WEIGHT_AXES),
    ):
        tally.add("all-gather", axes, microbatches * gathers * size)
        tally.add("reduce-scatter", axes, microbatches * size)
        tally.add("all-reduce", ("data",), size / size_of(mesh, axes))
    tally.add("all-gather", ("tensor",), 6 * streams)
    tally.add("reduce-scatter", ("tensor",), (4 if "output" in kept else 5) * streams)
    keys = 2 * streams * mesh["context"] * max(model.kv_heads // tensor, 1) / model.heads
    tally.add("all-gather", ("context",), 2 * keys)
    tally.add("reduce-scatter", ("context",), keys)
    tally.add("collective-permute", ("context",), 3 * streams / tensor)
    if expert > 1:
        rows = expert * exchange_sizes(model, work.device_tokens, expert).rows
        passes = 2 if "dispatched" in kept else 3
        tally.add("all-to-all", ("expert",), 2 * passes * streams * rows / work.device_tokens)
    return tally.sent


def minimum_traffic(work: Workload) -> Traffic:
    """Return what a device must send on this mesh, if no weight stays gathered from one pass to the next."""
    model, mesh, weights, item = work.recipe.model, work.mesh, work.weights, work.item_bytes
    microbatches, tensor = work.recipe.train.accumulation, mesh["tensor"]
    tally = _Tally(work)
    for values, gathers, axes in (
        (model.layers * (weights.sharded - weights.experts) + weights.table, 2, WEIGHT_AXES),
        (weights.table, 1, WEIGHT_AXES),  # The embedding's gradient does not depend on the embedding.
        (model.layers * weights.experts / mesh["expert"], 2, _EXPERT_WEIGHT_AXES),
    ):
        size = values * item / tensor
        tally.add("all-gather", axes, microbatches * gathers * size)
        tally.add("reduce-scatter", axes, microbatches * size)
        tally.add("all-reduce", ("data",), size / size_of(mesh, axes))
    streams = microbatches * model.layers * work.device_tokens * model.dim * item
    tally.add("all-reduce", ("tensor",), 4 * streams)
    tally.add("all-to-all", ("expert",), 4 * streams * model.experts_per_token)
    return tally.sent


def bytes_by_kind(work: Workload, traffic: Traffic) -> dict[str, int]:
    """Total the traffic by its kind. What crosses the network between slices is a kind of its own."""
    sent: Counter[str] = Counter()
    for collective, size in traffic.items():
        crossing = round(size * _share_between_slices(work, collective))
        sent[BETWEEN_SLICES] += crossing
        sent[collective.kind] += size - crossing
    return {kind: size for kind, size in sorted(sent.items()) if size}


def busiest_link_bytes(work: Workload, traffic: Traffic) -> int:
    """Return the bytes that the busiest link of a slice carries in one direction in a step.

    Along a line, collectives can peak on different links. Their peaks are added, as if they took turns.
    """
    torus, sizes = (
        slice_torus(work.accelerator),
        tuple((work.mesh | {"data": work.mesh["data"] // work.slices}).items()),
    )
    totals = [0.0] * len(torus.shape)
    for collective, size in traffic.items():
        within = size * (1 - _share_between_slices(work, collective))
        for dimension, load in enumerate(_loads_per_sent_byte(torus, sizes, collective)):
            totals[dimension] += within * load
    return round(max(totals))


@functools.lru_cache(maxsize=1 << 16)
def _loads_per_sent_byte(
    torus: Torus, sizes: tuple[tuple[str, int], ...], collective: Collective
) -> tuple[float, ...]:
    """`sizes` are those within a slice. A collective whose axes are not known is spread over all links."""
    kind, axes = collective if collective.axes else ("all-gather", AXES)
    mesh = dict(sizes)
    share = _sent_share(kind, size_of(mesh, axes))
    return tuple(load / share for load in link_loads(torus, place(torus, mesh), kind, axes)) if share else ()


def _sent_share(kind: str, devices: int) -> float:
    """Return the part of a collective's array that each of its devices sends."""
    return 1 if kind == "collective-permute" and devices > 1 else (devices - 1) / devices


def _share_between_slices(work: Workload, collective: Collective) -> float:
    """A collective runs within each slice on the whole array, and between slices on one device's shard."""
    if collective.kind == BETWEEN_SLICES:
        return 1
    if "data" not in collective.axes or work.slices == 1:
        return 0
    return (work.slices - 1) / (size_of(work.mesh, collective.axes) - 1)
