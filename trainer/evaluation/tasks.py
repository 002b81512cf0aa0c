"""Load the harness's tasks, with their data, and score a model on them."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Read as these libraries are imported or called. Metrics on the Hub are code, and JAX must not be forked.
os.environ.update(HF_EVALUATE_OFFLINE="1", DISABLE_MULTIPROC="1")

import datasets
import jax
import numpy as np
from lm_eval.api.registry import metric_registry
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from trainer.data.chat import Chat
from trainer.data.retrying import summary
from trainer.data.storage import Storage
from trainer.data.tokenizer import Tokenizer
from trainer.data.user_function import seeded
from trainer.evaluation.evaluator import Evaluator, Interrupted
from trainer.evaluation.harness import PodctlLM
from trainer.spec.errors import RequestError, UserError, WorkError, nearest
from trainer.spec.evaluation import Eval
from trainer.spec.task_files import data_folders, members, task_configs, with_data_paths

_HARNESS_SEED = 1234  # of NumPy and of the few-shot examples, in `lm_eval` itself
_BOOTSTRAP_SAMPLES = 1000  # Its 100,000 would hold a pod up for minutes.
_NO_CODE_HINT = "podctl runs no downloaded or generated code. `podctl export` the model, and use lm_eval."


class Tasks:
    """Made on process 0 alone."""

    def __init__(
        self, wanted: Eval, tokenizer: Tokenizer, storage: Storage, working_folder: str | None = None
    ) -> None:
        """A relative path in a task is looked for in `working_folder` first, as the harness would."""
        self._wanted = wanted
        datasets.disable_progress_bars()
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a counter, even for local files
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        if wanted.chat:
            Chat(tokenizer).check_has_template()
        factory = _Factory(wanted.include_path, storage, working_folder)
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

    def score(self, evaluator: Evaluator, max_length: int, note: Callable[[str], None]) -> dict[str, Any]:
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
        if model.cut_requests:
            note(f"{model.cut_requests:,} contexts lost their start, to fit in {max_length:,} tokens.")
        settings = {"limit": wanted.limit, "chat": wanted.chat, "length": max_length}
        kept = {key: found[key] for key in ("results", "n-shot", "versions")}
        kept["settings"] = settings | {"dtype": evaluator.model.dtype.name}
        plain = json.dumps(
            kept, default=lambda value: value.item() if isinstance(value, np.generic) else str(value)
        )
        return json.loads(plain, parse_constant=lambda _: None)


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


class _Factory(TaskFactory):
    """The one place where the harness shows a task's config before it acts on it."""

    def __init__(self, include_path: str | None, storage: Storage, working_folder: str | None) -> None:
        super().__init__()
        self._include_path, self._storage, self._working_folder = include_path, storage, working_folder
        self._label, self._data = "the tasks", ""

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        file = str(entry.yaml_path).removeprefix(self._storage.staged_root or "")
        is_users = self._include_path is not None and Path(file).is_relative_to(self._include_path)
        self._label = f"the task {entry.name}" + f" ({file})" * is_users
        self._data = (entry.cfg or {}).get("dataset_path", "")
        for member in members((entry.cfg or {}) | (overrides or {})):  # before its functions are imported
            if reason := _reason_to_refuse(member):
                raise RequestError(f"Cannot run {self._label}: {reason}.", hint=_NO_CODE_HINT)
        config = super()._load_full_config(entry, overrides)
        if not (is_users and self._include_path):
            return config
        folders = data_folders(file, self._include_path, self._working_folder)
        return with_data_paths(config, lambda path, is_local: self._locate(path, is_local, folders))

    def _locate(self, path: str, is_local: bool, folders: list[str]) -> str:
        for folder in folders if is_local else filter(None, [self._working_folder]):
            if found := self._storage.find(os.path.normpath(os.path.join(folder, os.path.expanduser(path)))):
                return found
        if not is_local:
            return path
        where = "" if os.path.isabs(path) else f" in {', '.join(folders)}"
        raise RequestError(
            f"Cannot read the data of {self._label}: there is no {path}{where}.",
            hint="Check the path. A file too large to be sent to a pod must be on its first worker.",
        )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # A task is a program.
            cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
            reason = f"{type(cause or error).__name__}: {summary(cause or error):.400}".rstrip(".")
            if "scripts are no longer supported" in reason or "find a module script" in reason:
                message = f"Cannot run {self._label}: it needs code that would be downloaded ({reason})."
                raise RequestError(message, hint=_NO_CODE_HINT) from None
            if isinstance(error, OSError) or type(error).__module__.startswith(("httpx", "huggingface_hub")):
                # `datasets` first says that the name is no local folder, and last gives its own advice.
                reason = reason.rpartition(" either: ")[2].partition(". Please")[0]
                raise WorkError(
                    f"Cannot reach the data of {self._label}, {self._data}: {reason}.",
                    hint="Check its name and the network. A gated data set needs HF_TOKEN. For data of your "
                    "own, write a task that names its files, and use --include-path.",
                ) from None
            raise RequestError(
                f"Cannot load {self._label}: {reason}.",
                hint="Check its keys and its data, and that it imports only the trainer's packages.",
            ) from None


def _reason_to_refuse(config: dict[str, Any]) -> str | None:
    if config.get("unsafe_code"):
        return "it is marked unsafe_code, and would run code that is downloaded or that the model writes"
    if (config.get("dataset_kwargs") or {}).get("trust_remote_code"):
        return "its data set asks for trust_remote_code, and would run downloaded code"
    for metric in () if config.get("process_results") else config.get("metric_list") or ():
        name = str(metric.get("metric"))
        # A `!function` has been turned into a path.
        if metric.get("hf_evaluate") or not (name in metric_registry or os.path.isabs(name)):
            near = None if metric.get("hf_evaluate") else nearest(name, metric_registry.keys())
            guess = f" (did you mean '{near}'?)" if near else ""
            return f"its metric '{name}'{guess} is not the harness's own, and would be downloaded code"
    return None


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
