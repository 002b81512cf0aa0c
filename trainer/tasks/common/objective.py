"""What every objective takes and gives."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from trainer.models.decoder import Decoder
from trainer.models.routing import RouterTotals
from trainer.spec.recipe.step import StepSpec

Batch = Mapping[str, Array]  # Each field is [rows, time] or [rows, 1].


class Totals(NamedTuple):
    """Sums and not means, so that unequal microbatches add up exactly."""

    loss: Array
    routers: RouterTotals | None  # stacked by layer; None for a dense model
    metrics: dict[str, Array]  # each from `summed`


class Models(NamedTuple):
    current: Decoder
    reference: Decoder | None
    reward: Decoder | None


class Objective(abc.ABC):
    def __init__(self, recipe: StepSpec) -> None:
        self.recipe = recipe

    def annotate(self, models: Models, rows: Batch) -> Batch:
        """Further fields, which no gradient goes through. It may be given any microbatch."""
        return {}

    def compare(self, batch: Batch) -> Batch:
        """Further fields, for which rows are held against each other. It is given the whole batch."""
        return {}

    @abc.abstractmethod
    def count(self, batch: Batch) -> Array:
        """What the summed loss is divided by."""

    @abc.abstractmethod
    def totals(self, model: Decoder, rows: Batch) -> Totals: ...


def hidden_states(model: Decoder, rows: Batch) -> tuple[Array, RouterTotals | None]:
    return model(rows["inputs"], rows["segments"], rows["positions"])


def summed(values: Array, counts: Array) -> Array:
    """The sum of the values that count, and their number."""
    return jnp.stack([jnp.where(counts, values, 0).sum(), counts.sum()], dtype=jnp.float32)


def means(metrics: Mapping[str, Any]) -> dict[str, float]:
    """On the host."""
    return {name: float(total / max(count, 1)) for name, (total, count) in metrics.items()}


def is_last_of_segment(segments: Array) -> Array:
    return (segments > 0) & (segments != jnp.pad(segments[:, 1:], ((0, 0), (0, 1))))
