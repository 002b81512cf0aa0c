"""Build one of the harness's tasks: refuse what would run downloaded code, and find the user's data."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.registry import metric_registry
from lm_eval.tasks._factory import TaskFactory
from pyarrow import ArrowInvalid

from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError, UserError, WorkError, first_few, nearest, summary
from trainer.spec.recipe.task_files import data_folders, members, with_data_paths

_NO_CODE_HINT = "podctl runs no downloaded or generated code. `podctl export` the model, and use lm_eval."


class CheckingFactory(TaskFactory):
    """The factory is the only place where the harness exposes a task's config before it acts on it."""

    def __init__(self, include_path: str | None, storage: Storage, working_folder: str | None) -> None:
        super().__init__()
        self._include_path, self._storage, self._working_folder = include_path, storage, working_folder
        self._label, self._data, self._files = "the tasks", "", list[str]()

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        file = str(entry.yaml_path).removeprefix(self._storage.staged_root or "")
        is_users = self._include_path is not None and Path(file).is_relative_to(self._include_path)
        self._label = f"the task {entry.name} ({file})" if is_users else f"the task {entry.name}"
        self._data = (entry.cfg or {}).get("dataset_path", "")
        self._files = []
        for member in members((entry.cfg or {}) | (overrides or {})):  # Check before any import.
            if reason := _reason_to_refuse(member):
                raise RequestError(f"Cannot run {self._label}: {reason}.", hint=_NO_CODE_HINT)
        config = super()._load_full_config(entry, overrides)
        if not (is_users and self._include_path):
            return config
        if not any(config.get(key) for key in ("dataset_path", "custom_dataset", "group", "class")):
            raise RequestError(
                f"{file}: dataset_path is missing.", hint="For a file of JSON Lines, it is json."
            )
        folders = data_folders(file, self._include_path, self._working_folder)
        return with_data_paths(config, lambda path, is_local: self._locate(path, is_local, folders))

    def _locate(self, path: str, is_local: bool, folders: list[str]) -> str:
        for folder in folders if is_local else filter(None, [self._working_folder]):
            if place := self._storage.find(os.path.normpath(os.path.join(folder, os.path.expanduser(path)))):
                self._files.append(path)
                return place
        if not is_local:
            return path
        where = "" if os.path.isabs(path) else f" in {', '.join(folders)}"
        raise RequestError(
            f"Cannot read the data of {self._label}: there is no {path}{where}.",
            hint="Check the path. A file too large to be sent to a pod must be on its first worker.",
        )

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # A task runs code, which may raise anything.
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
            if self._files and (cause or isinstance(error, StopIteration | ArrowInvalid)):
                reason = "it has no records" if isinstance(error, StopIteration) else reason
                raise RequestError(
                    f"Cannot read {first_few(self._files, 3)}, the data of {self._label}: {reason}.",
                    hint=f"The task's dataset_path says that it is {self._data}.",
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
