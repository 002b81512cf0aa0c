"""Read a compiled program's text: its Pallas kernels, and the bytes that its collectives move."""

import math
import re
from collections import Counter
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|send)(-start)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def kernel_names(text: str) -> list[str]:
    calls = (line for line in text.splitlines() if 'custom_call_target="tpu_custom_call"' in line)
    return sorted({name for line in calls for name in re.findall(r"(\w+)\)*/pallas_call", line)[:1]})


def traffic(text: str) -> dict[str, int]:
    """Return the bytes that one device sends in one run of the program, by the kind of collective.

    It assumes rings, and skips loops of data-dependent length, which only the experts' overflow rounds have.
    """
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}
    entry = next(name for is_entry, name, _ in computations if is_entry)
    sent: Counter[str] = Counter()
    for kind, size in _transfers(bodies, entry, set()):
        sent[kind] += round(size)
    return {kind: size for kind, size in sorted(sent.items()) if size}


def _transfers(
    bodies: dict[str, str], name: str, chains: set[tuple[str, ...]]
) -> Iterator[tuple[str, float]]:
    for line in bodies[name].splitlines():
        if loop := re.search(r" while\(.*condition=%([^\s,]+), body=%([^\s,]+)", line):
            times = _trip_count(bodies[loop[1]], bodies[loop[2]])
            yield from ((kind, size * times) for kind, size in _transfers(bodies, loop[2], set(chains)))
        elif called := re.search(r"(?:calls| call\(.*to_apply)=%([^\s,]+)", line):
            yield from _transfers(bodies, called[1], chains)
        elif collective := _COLLECTIVE.search(line):
            # A transfer that overlaps several fusions, or a loop, appears in each. Count it once.
            if chain := re.search(r'channel_id=(\d+).*chain_id="(\d+)"', line):
                if chain.groups() in chains:
                    continue
                chains.add(chain.groups())
            yield _transfer(collective, line, is_scattered=name.startswith("all-reduce-scatter"))


def _trip_count(condition: str, body: str) -> int:
    """Assume a counter that runs from 0 to a constant. Its stride is above 1 if the loop was unrolled."""
    bound = re.search(r"[su]32\[\]\S* constant\((\d+)\)", condition)
    counter = re.search(r"get-tuple-element\(.*?\), index=(\d+)", condition)
    if not (bound and counter):
        return 0
    definitions = dict(re.findall(r"^ *%(\S+) = [su]32\[\]\S* (.*?\))", body, re.MULTILINE))
    results = re.findall(r"%([^\s,)]+)", body.rpartition("ROOT ")[2].partition(" tuple(")[2])

    def increase(name: str) -> int:
        operation, _, operands = definitions.get(name, "").partition("(")
        if operation == "constant":
            return int(operands[:-1])
        return sum(map(increase, re.findall(r"%([^\s,)]+)", operands))) if operation in ("add", "copy") else 0

    return math.ceil(int(bound[1]) / max(increase(results[int(counter[1])]), 1))


def _transfer(collective: re.Match[str], line: str, *, is_scattered: bool) -> tuple[str, float]:
    shapes, kind, is_start = collective.groups()
    sizes = [
        math.prod(int(size) for size in dimensions.split(",") if size) * int(bits or 8) / 8
        for bits, dimensions in _ARRAY.findall(shapes)
    ]
    # The start of an asynchronous collective lists its operand beside its result.
    size = max(sizes) if is_start and kind != "all-reduce" else sum(sizes)
    if kind in ("send", "collective-permute"):
        return "between-slices" if kind == "send" else kind, size
    devices = _group_size(line)
    if kind == "reduce-scatter":
        return kind, size * (devices - 1)
    if kind == "all-reduce" and not is_scattered:
        size *= 2
    return "reduce-scatter" if is_scattered else kind, size * (devices - 1) / devices


def _group_size(line: str) -> int:
    groups = line.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if counted := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(counted[1])
    named = re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups)
    assert named, f"unknown replica groups: {groups:.100}"
    axes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
    return math.prod(
        int(part or axes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
    )
