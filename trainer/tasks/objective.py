"""The base class of the tasks' losses, with its inputs and outputs."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer.models.cross_entropy import TokenScores
from trainer.models.decoder import Decoder
from trainer.models.routing import RouterTotals
from trainer.sharding import after
from trainer.spec.recipe.step import StepSpec

Batch = Mapping[str, Array]  # Each field is [rows, time] or [rows, 1].


class Totals(NamedTuple):
    """A batch's results. They are sums and not means, so that unequal microbatches add up exactly."""

    loss: Array
    routers: RouterTotals | None  # stacked by layer; None for a dense model
    metrics: dict[str, Array]  # a result of `summed` for each metric
    added: Array | float = 0.0  # the extra terms, summed over the trained tokens; not part of `loss`


class Outputs:
    """The results of one forward pass, which the task's loss and your `train.loss` share.

    Your function is called as `function(outputs, **train.options)`. It returns a term, or a term and a dict
    of up to 32 metrics. Each is a scalar or `[batch, time]`. podctl averages it over the trained tokens of
    the whole step, and adds the term to the task's loss. The reported `loss` stays the task's own. The term
    is reported as `own/loss` and a metric as `own/NAME`, or as `held_out_own/...` on held-out data.

    The logits are not available, because they are only ever computed in chunks.
    """

    hidden: Array
    """The last hidden states: `[batch, time, dim]`."""
    batch: Batch
    """The rows: `inputs`, `targets`, `segments` and `positions`, each `[batch, time]`."""

    def __init__(self, model: Decoder, batch: Batch) -> None:
        self.model, self.batch = model, batch
        self._scores: dict[float, TokenScores] = {}
        self.hidden, self.routers = model(batch["inputs"], batch["segments"], batch["positions"])

    @property
    def is_trained(self) -> Array:
        """True for the tokens that the loss covers: `[batch, time]`."""
        return is_trained(self.batch)

    @property
    def log_likelihoods(self) -> Array:
        """The log-probability of each target token: `[batch, time]`."""
        return self.scores_at(1).log_likelihoods

    @property
    def log_z(self) -> Array:
        """The log-sum-exp of each token's logits: `[batch, time]`."""
        return self.scores_at(1).log_z

    @property
    def weights(self) -> dict[str, Any]:
        """The model's weights as nested dicts, with all layers stacked along a first axis."""
        return nnx.to_pure_dict(nnx.state(self.model))

    def scores_at(self, temperature: float) -> TokenScores:
        if temperature not in self._scores:
            hidden = self.hidden / temperature
            for scores in self._scores.values():
                hidden = after(scores.log_z[..., None], hidden)
            self._scores[temperature] = self.model.score_tokens(hidden, self.batch["targets"])
        return self._scores[temperature]


# A term is an extra loss. It returns its value for each token, and its named metrics for each token.
Term = Callable[[Outputs], tuple[Array, dict[str, Array]]]


class Objective(abc.ABC):
    def __init__(self, recipe: StepSpec, terms: Sequence[Term] = ()) -> None:
        self.recipe, self._terms = recipe, terms

    def totals(self, model: Decoder, rows: Batch) -> Totals:
        outputs, mask = Outputs(model, rows), is_trained(rows)
        totals = self.task_totals(outputs)
        for term in self._terms:
            values, metrics = term(outputs)
            totals = totals._replace(
                added=totals.added + summed(values, mask)[0],
                metrics=totals.metrics | {name: summed(metric, mask) for name, metric in metrics.items()},
            )
        return totals

    def annotate(self, model: Decoder, frozen: Mapping[str, Decoder], rows: Batch) -> Batch:
        """Compute more fields for a microbatch, without gradients. `frozen` has the task's frozen models."""
        return {}

    def compare(self, batch: Batch) -> Batch:
        """Compute more fields by comparing rows with each other. It gets the whole annotated batch."""
        return {}

    @abc.abstractmethod
    def count(self, batch: Batch) -> Array:
        """Return the number by which the summed loss is divided."""

    @abc.abstractmethod
    def task_totals(self, outputs: Outputs) -> Totals: ...


def rows_after(fields: Batch, rows: Batch) -> Batch:
    """Return the rows for a pass through a model, which must wait for the passes that gave `fields`."""
    inputs = rows["inputs"]
    for field in fields.values():
        inputs = after(field, inputs)
    return {**rows, "inputs": inputs}


def is_trained(rows: Batch) -> Array:
    """Mark the tokens of the answers or, in pre-training, all tokens except the padding."""
    return rows.get("trained", rows["segments"]) > 0


def summed(values: Array, mask: Array) -> Array:
    """Return the sum of the values where `mask` is true, and how many there are."""
    return jnp.stack([jnp.where(mask, values, 0).sum(), mask.sum()], dtype=jnp.float32)


def means(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Turn results of `summed` into means, on the host."""
    return {name: float(total / max(count, 1)) for name, (total, count) in metrics.items()}


def is_last_of_segment(segments: Array) -> Array:
    return (segments > 0) & (segments != jnp.pad(segments[:, 1:], ((0, 0), (0, 1))))
