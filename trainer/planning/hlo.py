"""Read the text of a partitioned or compiled program: its Pallas kernels, and what its collectives send.

Every collective is assumed to be a ring. What runs only for some data is left out: the branches of a
conditional, and a loop whose length the data decides. The experts' overflow rounds are such a loop.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trainer.spec.estimates.traffic import BETWEEN_SLICES, Collective, Traffic

# A kernel's metadata may put a brace at the start of a line, so a computation ends only at a brace alone.
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}(?:, \w+=\S+)?$", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute|send)"
    r"(-start)?\((?:[^%]*%([^\s,)]+))?"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_IOTA = re.compile(r"\[([\d,]+)\](?:T\(([\d,]+)\))?")


class Array(NamedTuple):
    dtype: str  # as XLA writes it, such as `bf16`
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * (8 if self.dtype == "pred" else _numbers(self.dtype)[0]) / 8


class Transfer(NamedTuple):
    """One collective of the program."""

    collective: Collective
    results: list[Array]
    sent: float  # by one device, in all of the times that the collective runs


def kernel_names(text: str) -> list[str]:
    calls = (line for line in text.splitlines() if 'custom_call_target="tpu_custom_call"' in line)
    return sorted({name for line in calls for name in re.findall(r"(\w+)\)*/pallas_call", line)[:1]})


def arrays(text: str) -> list[Array]:
    return [Array(dtype, _numbers(shape)) for dtype, shape in _ARRAY.findall(text)]


def traffic(text: str, mesh: Mapping[str, int]) -> Traffic:
    """Return the bytes that one device sends in one run of the program. `mesh` has its axes in order."""
    sent: Counter[Collective] = Counter()
    for transfer in transfers(text, mesh):
        sent[transfer.collective] += round(transfer.sent)
    return dict(sorted(sent.items()))


def transfers(text: str, mesh: Mapping[str, int]) -> list[Transfer]:
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def within(name: str, chains: set[tuple[str, ...]]) -> Iterator[Transfer]:
        for line in bodies[name].splitlines():
            if loop := re.search(r" while\(.*condition=%([^\s,]+), body=%([^\s,]+)", line):
                times = _trip_count(bodies[loop[1]], bodies[loop[2]])
                yield from (once._replace(sent=once.sent * times) for once in within(loop[2], set(chains)))
            elif called := re.search(r"(?:calls| call\(.*to_apply)=%([^\s,]+)", line):
                yield from within(called[1], chains)
            elif collective := _COLLECTIVE.search(line):
                # A transfer that overlaps several fusions, or a loop, appears in each. Count it once.
                if chain := re.search(r'channel_id=(\d+).*chain_id="(\d+)"', line):
                    if chain.groups() in chains:
                        continue
                    chains.add(chain.groups())
                yield _transfer(collective, bodies[name], mesh, name.startswith("all-reduce-scatter"))

    entry = next(name for is_entry, name, _ in computations if is_entry)
    return [transfer for transfer in within(entry, set()) if transfer.sent]


def _trip_count(condition: str, body: str) -> int:
    """Return 0 unless a counter runs from 0 to a constant. Its stride is above 1 if the loop was unrolled."""
    bound = re.search(r"[su]32\[\]\S* constant\((\d+)\)", condition)
    indices = dict(re.findall(r"%(\S+) = [su]32\[\]\S* get-tuple-element\(.*?\), index=(\d+)", condition))
    counters = [index for name, index in indices.items() if re.search(rf"%{re.escape(name)}[,)]", condition)]
    counters += re.findall(r"compare\(%[^\s,]+#(\d+)", condition)  # Later XLAs write `%tuple#0` in place.
    if not bound or len(counters) != 1 or " and(" in condition:
        return 0
    definitions = dict(re.findall(r"^ *%(\S+) = [su]32\[\]\S* (.*?\))", body, re.MULTILINE))
    results = re.findall(r"%([^\s,)]+)", body.rpartition("ROOT ")[2].partition(" tuple(")[2])

    def increase(name: str) -> int:
        operation, _, operands = definitions.get(name, "").partition("(")
        if operation == "constant":
            return int(operands[:-1])
        return sum(map(increase, re.findall(r"%([^\s,)]+)", operands))) if operation in ("add", "copy") else 0

    return math.ceil(int(bound[1]) / max(increase(results[int(counters[0])]), 1))


def _transfer(collective: re.Match[str], body: str, mesh: Mapping[str, int], is_scattered: bool) -> Transfer:
    """`is_scattered` says that the compiler has fused this all-reduce with a slice of its result."""
    shapes, kind, is_start, operand = collective.groups()
    line, results = collective.string, arrays(shapes)
    sizes = [array.nbytes for array in results]
    # The start of an asynchronous collective lists its operand beside its result.
    size = max(sizes) if is_start and kind != "all-reduce" else sum(sizes)
    if kind == "send":
        return Transfer(Collective(BETWEEN_SLICES, ()), results, size)
    if kind == "collective-permute":
        pairs = _numbers(line.partition("source_target_pairs=")[2].partition("}}")[0])
        axes = _differing_axes(np.array(pairs[::2], int), np.array(pairs[1::2], int), mesh)
        return Transfer(Collective(kind, axes), results, size if axes else 0)
    if kind == "ragged-all-to-all":  # With even routing, the smaller of its two buffers is full.
        name, _, index = operand.partition("#")
        sent = arrays(body.partition(f"%{name} = ")[2].partition("\n")[0])[int(index or 0)]
        kind, size = "all-to-all", min(size, sent.nbytes)
    group = _first_group(line.partition("replica_groups=")[2], math.prod(mesh.values()))
    if kind == "reduce-scatter":
        size *= len(group)
    elif is_scattered:
        kind = "reduce-scatter"
    elif kind == "all-reduce":
        size *= 2
    axes = _differing_axes(group, group[:1], mesh)
    return Transfer(Collective(kind, axes), results, size * (len(group) - 1) / len(group))


def _differing_axes(devices: np.ndarray, others: np.ndarray, mesh: Mapping[str, int]) -> tuple[str, ...]:
    """Return the mesh axes along which some device is apart from its partner among `others`."""
    places = (np.unravel_index(numbers, tuple(mesh.values())) for numbers in (devices, others))
    return tuple(axis for axis, here, there in zip(mesh, *places, strict=True) if (here != there).any())


def _first_group(groups: str, devices: int) -> np.ndarray:
    """Return the devices of one replica group. XLA lists them, or writes an iota, or names a mesh's axes."""
    if groups.startswith("{"):
        return np.array(_numbers(groups.partition("}")[0]) or range(devices))
    if counted := re.match(r"\[\d+,(\d+)\]<=(\S+)", groups):
        return _device_order(counted[2])[: int(counted[1])]
    named = re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", groups)
    assert named, f"unknown replica groups: {groups:.100}"
    sizes = {axis: int(size) for axis, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
    steps = {axis: [0] for axis in sizes}
    # `'a':(2)4` is a part of the axis `a`: of its factors, the 4 that comes after a 2.
    for axis, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", named[3]):
        extent = sizes[axis] // int(before or 1)
        stride = extent // int(part or extent)
        steps[axis] = [start + step for start in steps[axis] for step in range(0, extent, stride)]
    order = _device_order(named[2] or f"[{math.prod(sizes.values())}]")
    return order.reshape(tuple(sizes.values()))[np.ix_(*steps.values())].ravel()


def _device_order(text: str) -> np.ndarray:
    if not (iota := _IOTA.match(text)):
        return np.array(_numbers(text))
    shape = _numbers(iota[1])
    return (
        np.arange(math.prod(shape))
        .reshape(shape)
        .transpose(_numbers(iota[2] or "") or range(len(shape)))
        .ravel()
    )


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
