"""Estimate the bytes that a step's collectives send, and the load that they put on the busiest link."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from trainer.spec.estimates.matrices import (
    held_vocabulary,
    is_recomputed,
    layer_matrices,
    scored_vocabulary,
    scoring_models,
    updates,
)
from trainer.spec.estimates.workload import ModelSize, Workload
from trainer.spec.parallelism.mesh import AXES, WEIGHT_AXES, size_of
from trainer.spec.parallelism.torus import Torus, link_loads, place, slice_torus
from trainer.spec.recipe.model import Model

BETWEEN_SLICES = "between-slices"
_EXPERT_WEIGHT_AXES = ("fsdp", "context")
_TOKEN_AXES = ("data", *WEIGHT_AXES)
_FLOAT32_BYTES = 4


class Collective(NamedTuple):
    kind: str  # all-gather, reduce-scatter, all-reduce, all-to-all or collective-permute
    axes: tuple[str, ...]  # The mesh axes that it spans, in the order of `AXES`. It is empty if not known.


Traffic = Mapping[Collective, int]  # the bytes that one device sends in a step, if each collective is a ring


class _Tally:
    """Adds up the collectives of a step. Axes of size 1 are left out of the keys."""

    def __init__(self, work: Workload) -> None:
        self._mesh = work.mesh
        self._sizes: defaultdict[tuple[str, tuple[str, ...]], float] = defaultdict(float)

    def add(self, kind: str, axes: tuple[str, ...], size: float) -> None:
        """Count a collective whose array, when it is whole on a device, has `size` bytes."""
        self._sizes[kind, axes] += 2 * size if kind == "all-reduce" else size

    def traffic(self) -> Traffic:
        sent: defaultdict[Collective, int] = defaultdict(int)
        for (kind, axes), size in self._sizes.items():
            if size and (spanned := tuple([axis for axis in axes if self._mesh[axis] > 1])):
                share = _sent_share(kind, size_of(self._mesh, spanned))
                sent[Collective(kind, spanned)] += round(size * share)
        return dict(sent)


def estimate_traffic(work: Workload) -> Traffic:
    """Return what the train step sends, if routing is even. The sampling of rollouts is not part of it."""
    recipe, tally = work.recipe, _Tally(work)
    microbatches = recipe.train.accumulation
    for size in scoring_models(work):
        _add_forward_pass(tally, work, size, microbatches)
    _add_forward_pass(tally, work, work.size, updates(work) * microbatches)
    _add_backward_pass(tally, work, updates(work) * microbatches)
    _add_gradients(tally, work, updates(work))
    if recipe.optimizer.name == "muon" and not recipe.lora:
        _add_muon(tally, work, updates(work))
    return tally.traffic()


def minimum_traffic(work: Workload) -> Traffic:
    """Return what any step must send on this mesh, with these microbatches, if no weight stays gathered.

    Each pass gathers a weight once, and a gradient is reduce-scattered once and summed over `data` once a
    step. A token goes to each chosen expert and back once in each pass. The tensor axis sums the result of
    each block once in each pass. Nothing is sent for recomputation, padding, load balance or the optimizer.
    """
    recipe, mesh, item, tally = work.recipe, work.mesh, work.item_bytes, _Tally(work)
    microbatches, trainings = recipe.train.accumulation, updates(work)
    for size, forward, backward in (
        (work.size, trainings * microbatches, trainings * microbatches),
        *((size, microbatches, 0) for size in scoring_models(work)),
    ):
        model, weights, passes = size.model, size.weights, forward + backward
        table = size.vocab_size * model.dim
        multiplied = model.layers * (weights.sharded - weights.experts) + size.has_unembedding * table
        for values, gathers, axes in (
            (multiplied, passes, WEIGHT_AXES),
            (table, forward, WEIGHT_AXES),  # The embedding's gradient does not depend on the embedding.
            (model.layers * weights.experts / mesh["expert"], passes, _EXPERT_WEIGHT_AXES),
        ):
            tally.add("all-gather", axes, gathers * values * item / mesh["tensor"])
            tally.add("reduce-scatter", axes, 0 if recipe.lora else backward * values * item / mesh["tensor"])
        streams = model.layers * work.device_tokens * model.dim * item
        tally.add("all-reduce", ("tensor",), passes * (1 if model.parallel_block else 2) * streams)
        keys = _key_bytes(work, model, work.device_tokens * item)
        tally.add("all-gather", ("context",), forward * keys)
        tally.add("reduce-scatter", ("context",), backward * keys)
        if model.experts:
            tally.add("all-to-all", ("expert",), 2 * passes * model.experts_per_token * streams)
    if recipe.lora:
        adapters = recipe.model.layers * work.lora_per_layer * item / mesh["tensor"]
        tally.add("all-reduce", _TOKEN_AXES, trainings * adapters)
    else:
        tally.add("all-reduce", ("data",), trainings * work.parameters * item * mesh["data"] / work.devices)
    return tally.traffic()


def bytes_by_kind(work: Workload, traffic: Traffic) -> dict[str, int]:
    """Total the traffic by its kind. What crosses the network between slices is a kind of its own."""
    sent: Counter[str] = Counter()
    for collective, size in traffic.items():
        crossing = round(size * _share_between_slices(work, collective))
        sent[BETWEEN_SLICES] += crossing
        sent[collective.kind] += size - crossing
    return {kind: size for kind, size in sorted(sent.items()) if size}


def busiest_link_bytes(work: Workload, traffic: Traffic) -> int:
    """Return the bytes that the busiest link of a slice carries in one direction in a step."""
    sizes = work.mesh | {"data": work.mesh["data"] // work.slices}
    sent = [size * (1 - _share_between_slices(work, collective)) for collective, size in traffic.items()]
    links = _links(slice_torus(work.accelerator), tuple(sizes.items()), tuple(traffic))
    return round(max((sum(map(operator.mul, sent, loads)) for loads in links), default=0))


@functools.lru_cache(maxsize=4096)
def _links(
    torus: Torus, sizes: tuple[tuple[str, int], ...], collectives: tuple[Collective, ...]
) -> set[tuple[float, ...]]:
    """Return for each kind of link its bytes for each byte that a device sends in each collective.

    `sizes` are those within a slice. A collective whose axes are not known is spread over all links.
    """
    mesh, by_collective = dict(sizes), []
    placement = place(torus, mesh)
    for collective in collectives:
        kind, axes = collective if collective.axes else ("all-gather", AXES)
        share = _sent_share(kind, size_of(mesh, axes))
        by_collective.append([load and load / share for load in link_loads(torus, placement, kind, axes)])
    return set(zip(*by_collective, strict=True))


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


def _add_forward_pass(tally: _Tally, work: Workload, size: ModelSize, times: int) -> None:
    model, embedding = size.model, held_vocabulary(work, size) * size.model.dim * work.item_bytes
    column = times * work.device_tokens * work.item_bytes  # the bytes of one feature of every token
    for axes, matrices in _multiplied_bytes(work, size).items():
        tally.add("all-gather", axes, times * matrices)
    tally.add("all-gather", WEIGHT_AXES, times * embedding)
    blocks = model.layers * len(_last_matrices(model))
    tally.add("all-gather", ("tensor",), (blocks + size.has_unembedding) * model.dim * column)
    tally.add("reduce-scatter", ("tensor",), (blocks + 1) * model.dim * column)
    tally.add("all-gather", ("context",), _key_bytes(work, model, column))
    _add_swaps(tally, work, model, column, swaps=2)
    _add_exchange(tally, model, column, journeys=2)


def _add_backward_pass(tally: _Tally, work: Workload, times: int) -> None:
    """Count what the backward pass repeats or transposes, but for the weights' gradients."""
    size, model = work.size, work.recipe.model
    column = times * work.device_tokens * work.item_bytes
    for axes, matrices in _multiplied_bytes(work, size).items():
        tally.add("all-gather", axes, times * matrices)
    last_matrices, is_routed_again = _last_matrices(model), is_recomputed(model, "router")
    keeps_all, stream = model.remat == "none", model.dim * column
    # A block gathers its result's gradient and its input again, and scatters its input's gradient. Routed
    # experts that keep their sorted tokens need no input, unless an exchange's further rounds do.
    needs_input = not model.experts or is_routed_again or (work.mesh["expert"] > 1 and not keeps_all)
    gathers = model.layers * (2 * len(last_matrices) - (not needs_input))
    scatters = model.layers * sum(1 + is_recomputed(model, name) for name in last_matrices)
    tally.add("all-gather", ("tensor",), (gathers + (not work.recipe.lora)) * stream)
    tally.add("reduce-scatter", ("tensor",), (scatters + size.has_unembedding) * stream)
    keys = _key_bytes(work, model, column)
    tally.add("all-gather", ("context",), 0 if keeps_all else keys)
    tally.add("reduce-scatter", ("context",), keys)
    tally.add("all-reduce", ("tensor",), keys / work.mesh["context"] if model.kv_heads == 1 else 0)
    _add_swaps(tally, work, model, column, swaps=2 if keeps_all else 4)
    _add_exchange(tally, model, column, journeys=2 + is_routed_again + is_recomputed(model, "down"))


def _add_gradients(tally: _Tally, work: Workload, times: int) -> None:
    """Each microbatch's gradients are reduce-scattered. The replicas sum their shards once."""
    recipe, size, item = work.recipe, work.size, work.item_bytes
    model, microbatches = recipe.model, times * recipe.train.accumulation
    sharded: dict[tuple[str, ...], float]
    if lora := recipe.lora:
        # FSDP splits the factor whose long side is `model.dim`. Its devices all have the whole of the other.
        dense = (matrix for matrix in layer_matrices(size) if not matrix.is_routed)
        widths = [matrix.width for matrix in dense if matrix.name in lora.targets]
        sharded = {WEIGHT_AXES: model.layers * len(widths) * lora.rank * model.dim * item}
        replicated = model.layers * sum(widths) * lora.rank * item / work.mesh["tensor"]
        tally.add("all-gather", WEIGHT_AXES, 2 * microbatches * sharded[WEIGHT_AXES])
    else:
        sharded = _multiplied_bytes(work, size)
        sharded[WEIGHT_AXES] += held_vocabulary(work, size) * model.dim * item
        replicated = model.layers * size.weights.norms * _FLOAT32_BYTES
    for axes, gradients in sharded.items():
        tally.add("reduce-scatter", axes, microbatches * gradients)
        tally.add("all-reduce", ("data",), times * gradients / size_of(work.mesh, axes))
    if recipe.train.accumulation == 1:
        tally.add("all-reduce", _TOKEN_AXES, times * replicated)
    else:
        tally.add("all-reduce", WEIGHT_AXES, microbatches * replicated)
        tally.add("all-reduce", ("data",), times * replicated)


def _key_bytes(work: Workload, model: Model, column: int) -> int:
    """Return the bytes of all layers' keys and values that a device attends to."""
    heads = max(model.kv_heads // work.mesh["tensor"], 1)
    return 2 * model.layers * heads * model.head_dim * column * work.mesh["context"]


def _add_swaps(tally: _Tally, work: Workload, model: Model, column: int, swaps: int) -> None:
    """To balance causal attention, the context axis swaps half of the queries, or of their results."""
    queries = model.layers * model.heads * model.head_dim * column / work.mesh["tensor"]
    tally.add("collective-permute", ("context",), swaps * queries / 2)


def _add_exchange(tally: _Tally, model: Model, column: int, journeys: int) -> None:
    if model.experts:
        choices = model.layers * model.experts_per_token * model.dim * column
        tally.add("all-to-all", ("expert",), journeys * choices)


def _add_muon(tally: _Tally, work: Workload, times: int) -> None:
    """Each device collects its share of the matrices of each shape, rounded up, and sends them back."""
    model, counts = work.recipe.model, defaultdict[tuple[int, bool], int](int)
    for matrix in layer_matrices(work.size):
        counts[matrix.width, matrix.is_routed] += model.layers * matrix.copies
    for (width, is_routed), count in counts.items():
        axes = (*(_EXPERT_WEIGHT_AXES if is_routed else WEIGHT_AXES), "tensor")
        share = -(-count // work.devices) * width * model.dim * _FLOAT32_BYTES
        tally.add("all-to-all", axes, 2 * times * share)
        tally.add("all-gather", ("data",), times * share * work.mesh["data"])


def _multiplied_bytes(work: Workload, size: ModelSize) -> dict[tuple[str, ...], float]:
    """Return the bytes of the matrices that one pass gathers on a device, by the axes that split them."""
    model, weights, tensor, item = size.model, size.weights, work.mesh["tensor"], work.item_bytes
    # The tensor axis does not split a single key head.
    whole = 2 * model.dim * model.head_dim if model.kv_heads == 1 else 0
    layer = (whole + (weights.dense - whole) / tensor) * item + weights.router * _FLOAT32_BYTES
    return {
        WEIGHT_AXES: model.layers * layer + scored_vocabulary(work, size) * model.dim * item,
        _EXPERT_WEIGHT_AXES: model.layers * weights.experts * item / (tensor * work.mesh["expert"]),
    }


def _last_matrices(model: Model) -> tuple[str, ...]:
    """Name the matrix that ends each block of a layer. Shared experts are a block beside the routed ones."""
    return ("output", "down", "down") if model.experts and model.shared_experts else ("output", "down")
