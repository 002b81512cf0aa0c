"""Benchmark scores, one for each metric of each task."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from trainer.spec.recipe.evaluation import metrics_in


class Score(BaseModel):
    """An item of `scores` in `status --json`."""

    step: int | None
    task: str
    metric: str
    filter: str
    value: float | None
    stderr: float | None
    num_fewshot: int | None
    limit: int | None
    chat: bool
    length: int
    dtype: str


def scores_in(found: Mapping[str, Any]) -> Iterator[Score]:
    """Of a `scores` event, or of what `podctl eval` found."""
    for metric in metrics_in(found.get("results", {})):
        shots = found["n-shot"].get(metric.task)
        yield Score(step=found.get("step"), **metric._asdict(), num_fewshot=shots, **found["settings"])
