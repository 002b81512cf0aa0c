"""Load the harness's tasks, with their data, and score a model on them."""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

# Read as these libraries are imported or called. Metrics on the Hub are code, and JAX must not be forked.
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

_HARNESS_SEED = 1234  # of NumPy and of the few-shot examples, in `lm_eval` itself
_BOOTSTRAP_SAMPLES = 1000  # Its 100,000 would hold a pod up for minutes.
_MAX_WARNINGS = 5


class Tasks:
    """Made on process 0 alone."""

    def __init__(
        self, wanted: Eval, tokenizer: Tokenizer, storage: Storage, working_folder: str | None = None
    ) -> None:
        """A relative path in a task is looked for in `working_folder` first, as the harness would."""
        self._wanted = wanted
        datasets.disable_progress_bars()
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a counter, even for local files
        self._warnings, log = _Warnings(logging.WARNING), logging.getLogger("lm_eval")
        log.handlers, log.propagate = [self._warnings], False
        if wanted.chat:
            Chat(tokenizer).check_has_template()
        factory = CheckingFactory(wanted.include_path, storage, working_folder)
        manager = _manager(wanted, storage)
        manager._factory = factory
        with _harness_seeds(), factory.explaining():
            self._loaded = manager.load(_matching(wanted, manager))
        self.by_name: dict[str, Any] = self._loaded["tasks"]
        for task in self.by_name.values():
            # A task that says 0 has no examples to show.
            own = task.get_config("num_fewshot")
            task.set_config(
                "num_fewshot", (own or 0) if wanted.num_fewshot is None or own == 0 else wanted.num_fewshot
            )

    def score(self, evaluator: Evaluator, max_length: int, warn: Callable[[str], None]) -> dict[str, Any]:
        """The harness's `results`, its `n-shot` and `versions`, and our `settings`, all fit for JSON."""
        wanted, model = self._wanted, PodctlLM(evaluator, max_length)
        for task in self.by_name.values():
            task.set_fewshot_seed(_HARNESS_SEED)
        with _harness_seeds(), _explaining_faults():
            found = evaluate(
                model,
                self._loaded,
                limit=wanted.limit,
                bootstrap_iters=_BOOTSTRAP_SAMPLES,
                apply_chat_template=wanted.chat,
                fewshot_as_multiturn=wanted.chat,
            )
        warnings = self._warnings.take()
        for text, count in warnings[:_MAX_WARNINGS]:
            warn(f"The harness says{f' {count:,} times' * (count > 1)}: {text}")
        if rarer := warnings[_MAX_WARNINGS:]:
            warn(f"The harness gave {counted(len(rarer), 'more warning')}.")
        if model.cut_requests:
            contexts = counted(model.cut_requests, "context")
            warn(f"The start of {contexts} was cut off, to fit in {max_length:,} tokens.")
        kept = {key: found[key] for key in ("results", "n-shot", "versions")}
        kept["settings"] = TaskSettings(
            limit=wanted.limit, chat=wanted.chat, length=max_length, dtype=evaluator.model.dtype.name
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
    """A transform draws from the same global generators, and is kept waiting meanwhile."""
    with seeded(0):
        np.random.seed(_HARNESS_SEED)
        yield


def _manager(wanted: Eval, storage: Storage) -> Any:
    """Listing the stock tasks takes many seconds, so the user's own do without them if they can."""
    if wanted.include_path is None:
        return TaskManager()
    folder = storage.locate(wanted.include_path)
    configs = task_configs(folder)  # The harness would pass over a broken file without a word.
    own = TaskManager(include_path=folder, include_defaults=False)
    has_groups = any("group" in config for config in configs.values())
    is_enough = not has_groups and set(wanted.tasks) <= set(own.all_tasks)
    return own if is_enough else TaskManager(include_path=folder)


def _matching(wanted: Eval, manager: Any) -> list[str]:
    found: list[str] = []
    for name in wanted.tasks:
        if not (matches := [name] if name in manager.task_index else manager.match_tasks([name])):
            where = "--include-path (eval.include_path in a recipe)"
            hint = f"A task of your own is a file that ends in .yaml, in the folder of {where}."
            if near := nearest(name, manager.all_tasks):
                hint = f"Did you mean '{near}'?"
            raise RequestError(f"There is no task '{name}'.", hint=hint)
        found += matches
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except (UserError, Interrupted, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # A task is a program.
        raise WorkError(
            f"The harness failed on a task: {type(error).__name__}: {summary(error):.400}",
            hint="Try the tasks one at a time. With --num-fewshot, a task needs that many spare examples.",
        ) from None
