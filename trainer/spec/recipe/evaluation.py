"""The `eval` section of a recipe, and the scores that it produces."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from trainer.spec.recipe.section import Count, Name, Section, Whole


class Eval(Section):
    tasks: Annotated[list[Name], Field(min_length=1)]
    """The harness's tasks, groups or tags, as a list or separated by commas. A name may contain `*`."""
    every: Count = 1000
    """Steps between evaluations. The last step is always scored."""
    include_path: Name | None = None
    """A folder of your own tasks, as `.yaml` files in the harness's format."""
    num_fewshot: Annotated[Whole, Field(ge=0)] | None = None
    """The number of solved examples before each question. Null uses the task's own number."""
    limit: Count | None = None
    """Score only this many documents of each task. Null scores all of them."""
    chat: bool = False
    """Put each question through the chat template."""
    length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens that the model reads at once. Null uses `model.max_length`, or
    `data.sequence_length`.
    """

    @field_validator("tasks", mode="before")
    @classmethod
    def _split_at_commas(cls, tasks: Any) -> Any:
        return task_names(tasks) if isinstance(tasks, str) else tasks


def task_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


class Metric(NamedTuple):
    task: str
    metric: str
    filter: str  # how the harness picks the answer out of a generated text, or "none"
    value: float | None
    stderr: float | None

    @property
    def name(self) -> str:
        name = f"{self.task}/{self.metric}"
        return name if self.filter == "none" else f"{name}/{self.filter}"


def metrics_in(results: Mapping[str, Mapping[str, Any]]) -> Iterator[Metric]:
    """Parse the harness's `results`, whose keys look like `acc,none` and `acc_stderr,none`."""
    for task, figures in results.items():
        for key, value in figures.items():
            metric, is_metric, kind = key.partition(",")
            if is_metric and not metric.endswith("_stderr"):
                stderr = figures.get(f"{metric}_stderr,{kind}")
                yield Metric(task, metric, kind, _number(value), _number(stderr))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
