"""Sort a model's layers into stacks, so that a scan can run layers that differ in kind and shape.

The layers form a group that repeats, and the group consists of runs of equal layers. Each run, in all its
repeats, is one stack. A stack's weights have a leading axis for its layers. Six layers with the pattern
A A B A A B are two repeats of a group, and two stacks: `layers` holds 0, 1, 3 and 4, and `layers_1` holds 2
and 5. Most models have only `layers`. Layers that differ only in their window or RoPE count as equal.

Each stack is compiled once. A pattern that does not divide the depth is a single group, which takes longer.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer.spec.recipe.model import Model

_FIRST = "layers"


class Stack(NamedTuple):
    name: str  # its key in the weights
    model: Model  # the settings from which its layers are built
    numbers: tuple[int, ...]  # the index of each of its layers in the model


def stacks_of(model: Model) -> tuple[list[Stack], int]:
    """Return the stacks in the order in which the group runs them, and the number of repeats."""
    layers = [model.layer_at(number) for number in range(model.layers)]
    size = _group_size(layers)
    stacks: list[Stack] = []
    for settings, run in itertools.groupby(range(size), key=layers.__getitem__):
        places = set(run)
        numbers = tuple(number for number in range(model.layers) if number % size in places)
        stacks.append(Stack(f"{_FIRST}_{len(stacks)}" if stacks else _FIRST, settings, numbers))
    return stacks, model.layers // size


def _group_size(layers: list[Model]) -> int:
    """Find the shortest group that repeats. Layers that are all equal are one group, and so one scan."""
    count = len(layers)
    if all(layer == layers[0] for layer in layers):
        return count
    return next(size for size in range(2, count + 1) if layers == layers[:size] * (count // size))


def is_stack(name: str) -> bool:
    """Say whether this top-level key of the weights holds a stack."""
    return name.partition("_")[0] == _FIRST


def only_stacks(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tree for name, tree in weights.items() if is_stack(name)}
