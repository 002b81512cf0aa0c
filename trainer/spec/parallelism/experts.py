"""The sizes of a mixture of experts' buffers. The layer allocates by them, and the estimate too."""

import math
from dataclasses import dataclass

from trainer.spec.recipe.model import Model

_SMALLEST_TILE = 16  # the rows of bfloat16 in a TPU's vector register
_LARGEST_TILE = 512
_ROUND_SLACK = 1.25
TILES_IN_MEAN_LOAD = 4  # at least


@dataclass(frozen=True)
class Exchange:
    rows: int  # that one device sends to one other in a round
    may_overflow: bool  # into further rounds


def grouped_rows(choices: int, experts: int) -> tuple[int, int]:
    """A tile's rows, and those of a buffer that holds any routing with each expert starting on a tile.

    A tile is at most a quarter of an expert's mean load, which bounds the rows spent on padding.
    """
    tile = _LARGEST_TILE
    while tile > _SMALLEST_TILE and TILES_IN_MEAN_LOAD * tile * experts > choices:
        tile //= 2
    return tile, (choices + min(experts, choices) * (tile - 1)) // tile * tile


def expert_capacity(model: Model, tokens: int) -> int | None:
    """How many of one device's tokens an expert takes. None: all that choose it."""
    if not (model.experts and model.capacity_factor):
        return None
    return math.ceil(min(tokens, model.capacity_factor * tokens * model.experts_per_token / model.experts))


def exchange_sizes(model: Model, tokens: int, devices: int) -> Exchange:
    """For `tokens` on each of the expert axis's `devices`."""
    assert model.experts
    held = model.experts // devices
    most = tokens * min(model.experts_per_token, held)
    if capacity := expert_capacity(model, tokens):
        return Exchange(min(most, capacity * held), may_overflow=False)
    even_share = tokens * model.experts_per_token / devices
    rows = min(most, math.ceil(_ROUND_SLACK * even_share / _SMALLEST_TILE) * _SMALLEST_TILE)
    return Exchange(rows, may_overflow=rows < most)
