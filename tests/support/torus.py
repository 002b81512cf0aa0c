"""Made-up TPU devices with real coordinates, and a router that sends a collective over their links."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog

from trainer.spec.parallelism.mesh import AXES

KINDS = {
    "v2": "TPU v2",
    "v3": "TPU v3",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}


@dataclass(frozen=True)
class Tpu:
    id: int
    device_kind: str
    coords: tuple[int, int, int]
    core_on_chip: int
    process_index: int
    slice_index: int
    platform: str = "tpu"


def made_up_tpus(kind, lengths, cores=1, slices=1):
    """List the devices as JAX does, host by host. A host has 2x2x1 chips, and x changes fastest."""
    x_length, y_length, z_length = (*lengths, 1, 1, 1)[:3]
    hosts = itertools.product(range(slices), range(z_length), range(0, y_length, 2), range(0, x_length, 2))
    devices = []
    for process, (slice_index, z, top, left) in enumerate(hosts):
        rows, columns = range(y_length)[top : top + 2], range(x_length)[left : left + 2]
        for y, x, core in itertools.product(rows, columns, range(cores)):
            devices.append(Tpu(len(devices), kind, (x, y, z), core, process, slice_index))
    return devices


def groups_along(grid, axes):
    """Return the groups of devices that a collective over these mesh axes connects, one in each row."""
    indices = [AXES.index(axis) for axis in axes]
    moved = np.moveaxis(grid, indices, range(-len(indices), 0))
    return moved.reshape(-1, np.prod([grid.shape[index] for index in indices]))


class Router:
    """Sends every message hop by hop, and counts the bytes on each link in each direction.

    `rings` has the length of each dimension that wraps round, and None for the others.
    """

    def __init__(self, grid, rings):
        self.grid, self.rings = grid, (*rings, None, None)

    def loads(self, kind, axes):
        """Map each link to its bytes, if the collective's array has one byte."""
        groups, links = groups_along(self.grid, axes), Counter()
        if kind in ("all-to-all", "collective-permute"):
            for group in groups:
                is_permute = kind == "collective-permute"
                pairs = (
                    zip(group, group[::-1], strict=True) if is_permute else itertools.product(group, group)
                )
                for source, target in pairs:
                    self._send(links, source.coords, target.coords, 1 if is_permute else 1 / len(group))
            return links
        return _best_mixture([self._gather(groups, order) for order in itertools.permutations(range(3))])

    def _gather(self, groups, order):
        """Gather along one dimension after another, each time passing half of every piece each way round."""
        links = Counter()
        for group in groups:
            chips = sorted({device.coords for device in group})
            piece = 1 / len(chips)
            for dimension in order:
                lines = defaultdict(list)
                for chip in chips:
                    lines[chip[:dimension] + chip[dimension + 1 :]].append(chip)
                for line in lines.values():
                    for first, second in zip(line, line[1:] + line[:1], strict=True):
                        self._send(links, first, second, piece * (len(line) - 1) / 2)
                        self._send(links, second, first, piece * (len(line) - 1) / 2)
                piece *= len(line)
        return links

    def _send(self, links, source, target, size):
        """Go along x, then y, then z, each the shortest way. Two ways that are as short share the bytes."""
        for dimension in range(3):
            ring, distance = self.rings[dimension], target[dimension] - source[dimension]
            ways = {distance % ring, distance % ring - ring} if ring else {distance}
            shortest = [way for way in ways if abs(way) == min(map(abs, ways))]
            for way in shortest:
                step = 1 if way > 0 else -1
                for at in range(source[dimension], source[dimension] + way, step):
                    chip = (*target[:dimension], at % ring if ring else at, *source[dimension + 1 :])
                    links[chip, dimension, step] += size / len(shortest)


def _best_mixture(schedules):
    """Split the array among the schedules so that the busiest link has the least, by linear programming."""
    links = sorted(set().union(*schedules))
    if not links:
        return Counter()
    table = np.array([[schedule[link] for schedule in schedules] for link in links])
    limits = np.unique(np.column_stack([table, -np.ones(len(links))]), axis=0)
    count = len(schedules)
    shares = linprog([0] * count + [1], limits, np.zeros(len(limits)), [[1] * count + [0]], [1]).x[:count]
    return Counter(dict(zip(links, table @ shares, strict=True)))
