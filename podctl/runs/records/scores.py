"""Benchmark scores, one for each metric of each task."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from trainer.spec.recipe.evaluation import metrics_in


class Score(BaseModel):
    """One metric of one benchmark task."""

    step: int | None
    """The training step of the weights that were scored."""
    task: str
    """The task's name in lm-evaluation-harness."""
    metric: str
    """The metric's name, such as `acc_norm`."""
    filter: str
    """The harness's filter that extracted the answer from generated text, or `none`."""
    value: float | None
    """The score. Null if it is not a finite number."""
    stderr: float | None
    """Its standard error. Null if the harness gives none."""
    num_fewshot: int | None
    """Solved examples before each question. Null if the harness gives none, as for a group."""
    limit: int | None
    """The maximum number of documents scored. Null means all of them."""
    chat: bool
    """Whether the questions went through the chat template."""
    length: int
    """The context length, in tokens."""
    dtype: str
    """The type of the activations and matrix products."""


def scores_in(found: Mapping[str, Any]) -> Iterator[Score]:
    """Of a `scores` event, or of what `podctl eval` found."""
    for metric in metrics_in(found.get("results", {})):
        shots = found["n-shot"].get(metric.task)
        yield Score(step=found.get("step"), **metric._asdict(), num_fewshot=shots, **found["settings"])
