"""The sizes of the buffers in a mixture of experts, which the layer and the memory estimate both use."""

import math
from dataclasses import dataclass

from trainer.spec.recipe.model import Model

_SMALLEST_TILE = 16  # the rows of bfloat16 in a TPU's vector register
_LARGEST_TILE = 512
_BUFFER_SLACK = 1.25  # A round takes this many times an even share of the tokens.
TILES_IN_MEAN_LOAD = 4  # An expert's mean load fills at least this many tiles, unless they are the smallest.


@dataclass(frozen=True)
class ExpertBuffer:
    """The buffer in which a device multiplies the tokens of its experts."""

    tile: int  # Each expert's rows start at a multiple of this.
    rows: int
    may_overflow: bool  # whether uneven routing can need further rounds


def grouped_rows(choices: int, experts: int) -> tuple[int, int]:
    """Return the rows of a tile, and of a buffer that fits any routing if each expert starts on a new tile.

    A tile is at most a quarter of an expert's mean load, which bounds the rows spent on padding.
    """
    tile = _LARGEST_TILE
    while tile > _SMALLEST_TILE and TILES_IN_MEAN_LOAD * tile * experts > choices:
        tile //= 2
    return tile, _with_padding(choices, experts, tile)


def expert_capacity(model: Model, tokens: int) -> int | None:
    """Return how many of one device's tokens an expert accepts, or None if there is no limit."""
    if not (model.experts and model.capacity_factor):
        return None
    return math.ceil(min(tokens, model.capacity_factor * tokens * model.experts_per_token / model.experts))


def expert_buffer(model: Model, tokens: int, devices: int) -> ExpertBuffer:
    """Size the buffer for an expert axis of `devices` devices, each of which has `tokens` tokens."""
    assert model.experts
    held, choices = model.experts // devices, tokens * model.experts_per_token
    most = devices * tokens * min(model.experts_per_token, held)
    if capacity := expert_capacity(model, tokens):
        planned = most = min(most, devices * held * capacity)
    else:
        planned = min(most, math.ceil(_BUFFER_SLACK * choices))
    tile, _ = grouped_rows(choices, held)
    rows = _with_padding(planned, held, tile)
    return ExpertBuffer(tile, rows, may_overflow=rows < _with_padding(most, held, tile))


def multiplied_rows(model: Model, tokens: int, devices: int) -> int:
    """Return how many rows a device multiplies on average. Each expert's last tile is half padding."""
    assert model.experts
    padding = model.experts // devices * expert_buffer(model, tokens, devices).tile // 2
    return tokens * model.experts_per_token + padding


def _with_padding(choices: int, experts: int, tile: int) -> int:
    return (choices + min(experts, choices) * (tile - 1)) // tile * tile
