"""What an objective returns."""

from typing import NamedTuple

from jax import Array

from trainer.models.routing import RouterTotals


class Totals(NamedTuple):
    """Sums and not means, so that unequal parts of a batch add up exactly."""

    loss: Array
    tokens: Array
    routers: RouterTotals | None  # stacked by layer; None for a dense model
