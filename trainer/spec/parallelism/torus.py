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
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainer.spec.accelerators import Accelerator, TpuFamily

Block = tuple[int, ...]
Placement = Mapping[str, Block]  # It runs from the innermost axis to the outermost, without axes of size 1.

# An axis gets the best block that those before it have left. Tensor parallelism and the experts' exchange
# block every layer, and an all-to-all slows down with each hop. Weights can be gathered ahead of their use.
_PLACING_ORDER = ("tensor", "expert", "context", "fsdp", "data")
_CUBE_SIDE = 4
# These give the part of a device's array that crosses a link of a line, from how many of the group are behind
# the link and how many ahead. The step's only permutation reverses the order of a group.
_CROSSING: dict[str, Callable[[int, int], float]] = {
    "all-to-all": lambda behind, ahead: behind * ahead / (behind + ahead),
    "collective-permute": min,
}


class Torus(NamedTuple):
    shape: Block  # the devices of a chip, and then the chips along each dimension, in ascending order
    wraps: tuple[bool, ...]  # whether each of those dimensions is a ring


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


def link_loads(torus: Torus, placement: Placement, kind: str, axes: Collection[str]) -> list[float]:
    """Return the bytes that each link of a row of chips carries in one direction, dimension by dimension.

    They are for each byte of the collective's array, when it is whole on a device, and all groups run the
    collective at once. An all-reduce is a reduce-scatter and an all-gather, so its array counts twice.
    """
    members, rows = [], []
    for dimension, wraps in enumerate(torus.wraps):
        digits = tuple((block[dimension], axis in axes) for axis, block in placement.items())
        members.append(math.prod(count for count, is_spanned in digits if is_spanned))
        rows.append(_row_loads(digits, wraps, kind))
    if kind in _CROSSING:
        scales = [float(torus.shape[0])] * len(rows[1:])
    else:  # What one device of a chip has received, it can hand to the other if they are in one group.
        shares = _gathered_shares(members[1:], [max(row) for row in rows[1:]])
        scales = [share * torus.shape[0] / members[0] for share in shares]
    return [scale * load for scale, row in zip(scales, rows[1:], strict=True) for load in row]


@functools.cache
def _row_loads(digits: tuple[tuple[int, bool], ...], wraps: bool, kind: str) -> tuple[float, ...]:
    """Return the load on the link after each chip of a row, if the collective spans only this dimension.

    `digits` has each axis's count along the row, from the innermost, and whether the collective spans it.
    """
    groups, members, is_ring = [0], 1, False  # `groups` numbers the group of each chip.
    for count, is_spanned in digits:
        groups = [
            group if is_spanned else group * count + digit for digit in range(count) for group in groups
        ]
        members *= count if is_spanned else 1
        is_ring = wraps and is_spanned if count > 1 else is_ring
    crossing = _CROSSING.get(kind, _gather_crossing)
    if is_ring:  # Half of the bytes go each way round.
        return (len(groups) / members * crossing(members // 2, members - members // 2) / 2,) * len(groups)
    behind = (Counter(groups[: link + 1]).values() for link in range(len(groups)))
    return tuple(sum(crossing(count, members - count) for count in counts) for counts in behind)


def _gather_crossing(behind: int, ahead: int) -> float:
    """A device sends half to each neighbour. On a line, the hop between the ends adds the other half."""
    return 1 if behind and ahead else 0


def _gathered_shares(members: Sequence[int], peaks: Sequence[float]) -> list[float]:
    """Return how much of an all-gather's array each device sends along each dimension.

    It gathers along one dimension after another, and the last carries most. So parts of the array take the
    dimensions in different orders, to even out the busiest links, which carry `peaks` for each byte sent.
    Even the dimensions that every part takes first must gather their own shards, and the set for which that
    takes longest is the bottleneck. The others share what is left. A reduce-scatter is the same, reversed.
    """
    waiting = [dimension for dimension, count in enumerate(members) if count > 1]
    shares, held = [0.0] * len(members), 1
    while waiting:
        options = []
        for count in range(1, len(waiting) + 1):
            for chosen in itertools.combinations(waiting, count):
                gathered = held * math.prod(members[dimension] for dimension in chosen)
                sent = (gathered - held) / math.prod(members)
                options.append((sent / sum(1 / peaks[dimension] for dimension in chosen), gathered, chosen))
        load, held, chosen = max(options)
        for dimension in chosen:
            shares[dimension] = load / peaks[dimension]
            waiting.remove(dimension)
    return shares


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
        return *(round(max(by_link, default=0), 9) for by_link in loads), hops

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
