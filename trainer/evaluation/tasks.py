"""Load the harness's tasks, with their data, and score a model on them."""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

# These must be set before the imports. Metrics on the Hub are code, and JAX must not be forked.
os.environ.update(HF_EVALUATE_OFFLINE="1", DISABLE_MULTIPROC="1")

import datasets
import jax
import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from trainer.data.sources.storage import Storage
from trainer.data.stream.user_function import seeded
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.evaluation.evaluator import Evaluator, Interrupted
from trainer.evaluation.harness import PodctlLM
from trainer.evaluation.results import TaskSettings
from trainer.evaluation.task_factory import CheckingFactory
from trainer.spec.errors import RequestError, UserError, WorkError, counted, nearest, summary
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.task_files import task_configs

_HARNESS_SEED = 1234  # `lm_eval`'s own seed for NumPy and for the few-shot examples
_BOOTSTRAP_SAMPLES = 1000  # The default of 100,000 would keep a pod waiting for minutes.
_MAX_WARNINGS = 5


class Tasks:
    """The loaded benchmark tasks. Only process 0 has them."""

    def __init__(
        self, settings: Eval, tokenizer: Tokenizer, storage: Storage, working_folder: str | None = None
    ) -> None:
        """A relative path in a task is looked for in `working_folder` first, as the harness would."""
        self._settings = settings
        datasets.disable_progress_bars()
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would send a request even for local files.
        self._warnings, log = _Warnings(logging.WARNING), logging.getLogger("lm_eval")
        log.handlers, log.propagate = [self._warnings], False
        if settings.chat:
            Chat(tokenizer).check_has_template()
        factory = CheckingFactory(settings.include_path, storage, working_folder)
        manager = _manager(settings, storage)
        manager._factory = factory
        with _harness_seeds(), factory.reporting_errors():
            self._loaded = manager.load(_matching(settings, manager))
        self.by_name: dict[str, Any] = self._loaded["tasks"]
        for task in self.by_name.values():
            default = task.get_config("num_fewshot")
            keeps_default = settings.num_fewshot is None or default == 0  # With 0, a task has no examples.
            task.set_config("num_fewshot", (default or 0) if keeps_default else settings.num_fewshot)

    def score(self, evaluator: Evaluator, max_length: int, warn: Callable[[str], None]) -> dict[str, Any]:
        """Return the harness's `results`, `n-shot` and `versions`, and our `settings`, as JSON values."""
        settings, model = self._settings, PodctlLM(evaluator, max_length)
        for task in self.by_name.values():
            task.set_fewshot_seed(_HARNESS_SEED)
        with _harness_seeds(), _explaining_faults():
            results = evaluate(
                model,
                self._loaded,
                limit=settings.limit,
                bootstrap_iters=_BOOTSTRAP_SAMPLES,
                apply_chat_template=settings.chat,
                fewshot_as_multiturn=settings.chat,
            )
        warnings = self._warnings.take()
        for text, count in warnings[:_MAX_WARNINGS]:
            warn(f"The harness says {count:,} times: {text}" if count > 1 else f"The harness says: {text}")
        if rarer := warnings[_MAX_WARNINGS:]:
            warn(f"The harness gave {counted(len(rarer), 'more warning')}.")
        if model.cut_requests:
            contexts = counted(model.cut_requests, "context")
            warn(f"The start of {contexts} was cut off, to fit in {max_length:,} tokens.")
        kept = {key: results[key] for key in ("results", "n-shot", "versions")}
        kept["settings"] = TaskSettings(
            limit=settings.limit, chat=settings.chat, length=max_length, dtype=evaluator.model.dtype.name
        )
        plain = json.dumps(
            kept, default=lambda value: value.item() if isinstance(value, np.generic) else str(value)
        )
        return json.loads(plain, parse_constant=lambda _: None)


class _Warnings(logging.Handler):
    """The harness only logs some faults that change a score, such as an answer that is not a choice."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._counts = Counter[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if "using default" not in (text := record.getMessage()):
            self._counts[text.partition("\n")[0][:300]] += 1

    def take(self) -> list[tuple[str, int]]:
        counts, self._counts = self._counts, Counter()
        return counts.most_common()


@contextlib.contextmanager
def _harness_seeds() -> Iterator[None]:
    """A user's transform draws from the same global generators, so it is blocked meanwhile."""
    with seeded(0):
        np.random.seed(_HARNESS_SEED)
        yield


def _manager(settings: Eval, storage: Storage) -> Any:
    """Listing the stock tasks takes many seconds, so skip them if the user's own tasks suffice."""
    if settings.include_path is None:
        return TaskManager()
    folder = storage.locate(settings.include_path)
    configs = task_configs(folder)  # The harness would silently skip a broken file.
    user_tasks = TaskManager(include_path=folder, include_defaults=False)
    has_groups = any("group" in config for config in configs.values())
    is_enough = not has_groups and set(settings.tasks) <= set(user_tasks.all_tasks)
    return user_tasks if is_enough else TaskManager(include_path=folder)


def _matching(settings: Eval, manager: Any) -> list[str]:
    names: list[str] = []
    for name in settings.tasks:
        if not (matches := [name] if name in manager.task_index else manager.match_tasks([name])):
            where = "--include-path (eval.include_path in a recipe)"
            hint = f"A task of your own is a file that ends in .yaml, in the folder of {where}."
            if near := nearest(name, manager.all_tasks):
                hint = f"Did you mean '{near}'?"
            raise RequestError(f"There is no task '{name}'.", hint=hint)
        names += matches
    return list(dict.fromkeys(names))


@contextlib.contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except (UserError, Interrupted, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # A task runs code, which may raise anything.
        raise WorkError(
            f"The harness failed on a task: {type(error).__name__}: {summary(error):.400}",
            hint="Try the tasks one at a time. With --num-fewshot, a task needs that many spare examples.",
        ) from None
