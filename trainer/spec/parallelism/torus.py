"""Where each mesh axis lies on a slice's torus, and how heavily a collective loads the links there.

The real mesh and the time bound both take their placement from `place`. Each axis gets a block, which says
how many of its devices lie along each dimension. The first dimension counts the devices of one chip, which
need no link to reach each other. Along a dimension, the axes are nested like the digits of a number. So the
innermost axis has neighbours, and an outer one has a stride and shares each link with its sibling groups.

>>> from trainer.spec.accelerators import parse_accelerator
>>> torus = slice_torus(parse_accelerator("v6e-256"))
>>> place(torus, {"fsdp": 32, "expert": 8})
{'expert': (1, 4, 2), 'fsdp': (1, 4, 8)}
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainer.spec.accelerators import Accelerator, TpuFamily

Block = tuple[int, ...]
Placement = Mapping[str, Block]  # It runs from the innermost axis to the outermost, without axes of size 1.

# An axis gets the best block that those before it have left. Tensor parallelism and the experts' exchange
# block every layer, and an all-to-all slows down with each hop. Weights can be gathered ahead of their use.
_PLACING_ORDER = ("tensor", "expert", "context", "fsdp", "data")
_CUBE_SIDE = 4


class Torus(NamedTuple):
    shape: Block  # the devices of a chip, and then the chips along each dimension, in ascending order
    wraps: tuple[bool, ...]  # whether each of those dimensions is a ring


class _Spread(NamedTuple):
    """How the groups of a collective lie along one dimension."""

    members: int  # the places that one group has along the dimension
    siblings: int  # the groups that are interleaved there, and so share its links
    is_ring: bool  # whether a group reaches all the way round


def torus_of(family: TpuFamily, lengths: Sequence[int], devices_per_chip: int) -> Torus:
    """Describe a slice that has these numbers of chips along its dimensions, in any order."""
    lengths = sorted(length for length in lengths if length > 1)
    if family.pod_side:
        wraps = [length == family.pod_side for length in lengths]
    else:
        is_whole_cubes = len(lengths) == 3 and not any(length % _CUBE_SIDE for length in lengths)
        wraps = [is_whole_cubes] * len(lengths)
    return Torus((devices_per_chip, *lengths), (False, *wraps))


@functools.cache
def slice_torus(accelerator: Accelerator) -> Torus:
    """Return the usual topology. For a size that has none, assume the nearest to a cube or a square."""
    family, chips = accelerator.family, accelerator.chips
    if accelerator.topology:
        lengths = [int(length) for length in accelerator.topology.split("x")]
    else:
        lengths = [2, 2] if family.pod_side else [2, 2, 1] if chips % _CUBE_SIDE**3 else [_CUBE_SIDE] * 3
        for factor in sorted(_prime_factors(chips // math.prod(lengths)), reverse=True):
            lengths[lengths.index(min(lengths))] *= factor
    return torus_of(family, lengths, family.devices_per_chip)


def place(torus: Torus, sizes: Mapping[str, int]) -> Placement:
    """Give each axis its block. `sizes` are those within one slice, and multiply to its devices."""
    taken, blocks = (1,) * len(torus.shape), {}
    for axis in _PLACING_ORDER:
        if sizes.get(axis, 1) > 1:
            kind = "all-to-all" if axis == "expert" else "all-gather"
            blocks[axis] = _best_block(torus, taken, sizes[axis], kind)
            taken = _joined(taken, blocks[axis])
    return blocks


def link_loads(torus: Torus, placement: Placement, kind: str, axes: Collection[str]) -> tuple[float, ...]:
    """Return the bytes on the busiest link of each dimension of chips, in one direction.

    They are for each byte of the collective's array, when it is whole on a device, and all groups run the
    collective at once. An all-reduce is a reduce-scatter and an all-gather, so its array counts twice.
    """
    on_chip, *spreads = (_spread(torus, placement, axes, index) for index in range(len(torus.shape)))
    if kind in ("all-to-all", "collective-permute"):
        load = _all_to_all_load if kind == "all-to-all" else _mirror_load
        return tuple(torus.shape[0] * spread.siblings * load(spread) for spread in spreads)
    # What one device of a chip has received, it can hand to the other if they are in one group.
    return tuple(torus.shape[0] // on_chip.members * load for load in _gather_loads(spreads))


def _spread(torus: Torus, placement: Placement, axes: Collection[str], dimension: int) -> _Spread:
    members = span = nested = 1
    for axis, block in placement.items():
        nested *= block[dimension]
        if axis in axes and block[dimension] > 1:
            members, span = members * block[dimension], nested
    return _Spread(members, span // members, torus.wraps[dimension] and span == torus.shape[dimension])


def _all_to_all_load(spread: _Spread) -> float:
    """Every member sends a share to each one beyond the middle. A ring has two ways across."""
    pairs = spread.members**2 // 4
    return pairs / spread.members / (2 if spread.is_ring else 1)


def _mirror_load(spread: _Spread) -> float:
    """The step's only permutation reverses the members' order, so half of them send across the middle."""
    return spread.members // 2 / (2 if spread.is_ring else 1)


def _gather_loads(spreads: Sequence[_Spread]) -> list[float]:
    """Balance an all-gather, or its mirror image the reduce-scatter, over the dimensions that it spans.

    It gathers along one dimension after another, and the last carries most. So parts of the array take the
    dimensions in different orders. Even those that every part takes first must gather their own shards,
    and the set of dimensions for which that takes longest is the bottleneck. The rest share what is left.
    """
    # Half of the bytes go each way round. Where there is no ring, the hop that closes it doubles the load.
    links = [(2 if spread.is_ring else 1) / spread.siblings for spread in spreads]
    members = math.prod(spread.members for spread in spreads)
    waiting = [index for index, spread in enumerate(spreads) if spread.members > 1]
    loads, held = [0.0] * len(spreads), 1
    while waiting:
        options = []
        for count in range(1, len(waiting) + 1):
            for chosen in itertools.combinations(waiting, count):
                gathered = held * math.prod(spreads[index].members for index in chosen)
                load = (gathered - held) / members / sum(links[index] for index in chosen)
                options.append((load, gathered, chosen))
        load, held, chosen = max(options)
        for index in chosen:
            loads[index] = load
            waiting.remove(index)
    return loads


@functools.cache
def _best_block(torus: Torus, taken: Block, size: int, kind: str) -> Block:
    """Minimize the load of the axis's own collective, then that of the outer axes, and then the hops."""
    free = tuple(length // used for length, used in zip(torus.shape, taken, strict=True))

    def costs(block: Block) -> tuple[float, ...]:
        outer = tuple(length // used for length, used in zip(free, block, strict=True))
        placement = {"inner": taken, "placed": block, "outer": outer}
        loads = (
            link_loads(torus, placement, *load) for load in ((kind, ["placed"]), ("all-gather", ["outer"]))
        )
        hops = sum((count - 1) * stride for count, stride in zip(block[1:], taken[1:], strict=True))
        return *(round(max(by_dimension, default=0), 9) for by_dimension in loads), hops

    return min(_blocks(size, free), key=costs)


def _blocks(size: int, free: Block) -> Iterator[Block]:
    """Yield each block of `size` devices whose sides divide those of `free`.

    Those that favour the first dimensions come first, and so win a tie. A host's chips lie along them.
    """
    if not free:
        yield from [()] * (size == 1)
        return
    common = math.gcd(size, free[0])
    for side in range(common, 0, -1):
        if common % side == 0:
            yield from ((side, *rest) for rest in _blocks(size // side, free[1:]))


def _joined(inner: Block, outer: Block) -> Block:
    return tuple(first * second for first, second in zip(inner, outer, strict=True))


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            yield factor
            number //= factor
