"""Carry out a recipe's `eval`, which scores the weights between two steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import Mesh

from trainer.data.stream.pipeline import Pipeline
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.evaluation.evaluator import Evaluator, Interrupted
from trainer.models.abstract_model import AbstractModel, shardings_of
from trainer.models.adapters import Weights
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.events import Event
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.schema import Recipe
from trainer.training.report import Reporter

if TYPE_CHECKING:
    from trainer.evaluation.tasks import Tasks


def load_tasks(settings: Eval, pipeline: Pipeline, cluster: Cluster) -> "Tasks | None":
    """Load the tasks before step 1, so that a mistake costs no training. Only process 0 gets them."""
    loaded: list[Tasks] = []

    def load() -> tuple[str, str | None, bool] | None:
        try:
            from trainer.evaluation.tasks import Tasks

            loaded.append(Tasks(settings, pipeline.tokenizer, pipeline.storage))
        except ModuleNotFoundError as error:
            return f"The recipe's eval needs {error.name}.", "Install podctl with its `eval` extra.", True
        except UserError as error:
            return error.message, error.hint, isinstance(error, RequestError)
        return None

    if refusal := cluster.broadcast(load):
        raise (RequestError if refusal[2] else WorkError)(refusal[0], hint=refusal[1])
    return loaded[0] if loaded else None


class PeriodicEval:
    def __init__(
        self,
        tasks: "Tasks | None",
        trained: AbstractModel,
        recipe: Recipe,
        tokenizer: Tokenizer,
        cluster: Cluster,
        report: Reporter,
        should_stop: Callable[[], bool],
    ) -> None:
        assert recipe.eval is not None
        self._tasks, self._cluster, self._report = tasks, cluster, report
        self._length = recipe.eval.length or recipe.model.max_length or recipe.data.sequence_length
        settings, precision = trained.settings.for_inference(), recipe.train.precision
        mesh = _without_context_axis(trained.mesh)
        self._model = AbstractModel(
            settings, trained.vocab_size, trained.variant, precision, mesh, trained.storage
        )
        self._evaluator = Evaluator(
            self._model,
            tokenizer,
            cluster,
            lambda *_: report.heartbeat.begin("evaluating"),
            should_stop,
            report.warn,
        )

    def score(self, step: int, weights: Weights) -> Event | None:
        """Score the weights. A task that fails gives a warning, and never ends the run."""

        def work() -> dict[str, Any]:
            assert self._tasks is not None
            return self._tasks.score(self._evaluator, self._length, self._report.warn)

        self._report.phase("evaluating")
        results = None
        try:
            results = self._evaluator.run(jax.device_put(weights, shardings_of(self._model.abstract)), work)
        except Interrupted:
            self._report.warn(f"Step {step} was not scored, so that the run can save and stop in time.")
        except UserError as error:
            self._report.warn(f"Step {step} was not scored. {error.with_hint}")
        results = self._cluster.gather(results)[0]  # Every worker reports the same metrics.
        self._report.phase("training")
        return self._report.scores(step, results) if results else None


def _without_context_axis(mesh: Mesh) -> Mesh:
    """Give the context axis's devices to `fsdp`, because decoding has one token per row to split."""
    shape = dict(mesh.shape) | {"fsdp": mesh.shape["fsdp"] * mesh.shape["context"], "context": 1}
    return Mesh(mesh.devices.reshape(tuple(shape.values())), mesh.axis_names, axis_types=mesh.axis_types)
