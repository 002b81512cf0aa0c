"""Read the YAML files of the user's own benchmark tasks, with their includes and their data paths."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainer.spec.errors import RequestError
from trainer.spec.recipe.yaml_file import parse_yaml
from trainer.spec.text import read_text

MAX_TASK_FILES = 2000
_MAX_INCLUDES = 50
_FILE_LOADERS = ("json", "csv", "parquet", "arrow", "text")  # These are built into `datasets`.

Config = dict[str, Any]
# Such a function takes a path and whether it is certainly local, and returns the path to use.
Relocate = Callable[[str, bool], str]


def task_configs(folder: str, on_file: Callable[[str], None] = lambda path: None) -> dict[str, Config]:
    """Map each task file to its config, with includes merged. Refuse a file that the harness would skip."""
    if not os.path.isdir(folder):
        raise RequestError(
            f"There is no folder {folder}.", hint="Name the folder of your tasks' .yaml files."
        )
    paths = sorted(Path(folder).glob("**/*.yaml"))
    if len(paths) > MAX_TASK_FILES:
        raise RequestError(f"{folder} has more than the limit of {MAX_TASK_FILES:,} .yaml files.")
    return {str(path): _with_includes(path, [], on_file) for path in paths}


def _with_includes(path: Path, seen: list[Path], on_file: Callable[[str], None]) -> Config:
    seen.append(path)
    on_file(os.path.normpath(path))
    document = parse_yaml(read_text(path).replace("!function ", "!!str "), str(path))
    if not isinstance(config := document.value, dict):
        raise RequestError(f"{path}: a task is a mapping of keys.", hint="Fix it, or move it elsewhere.")
    included: Config = {}
    names = config.get("include") or []
    for name in names if isinstance(names, list) else [names]:
        place, other = f"{path}:{document.lines.get(('include',), 1)}", path.parent / str(name)
        if not os.path.isfile(other):
            raise RequestError(f"{place}: include: there is no file {other}.")
        if any(map(other.samefile, seen)) or len(seen) > _MAX_INCLUDES:
            raise RequestError(f"{place}: include: {name} comes twice, or after {_MAX_INCLUDES} others.")
        included |= _with_includes(other, seen, on_file)
    return included | config


def data_folders(task_file: str, include_path: str, working_folder: str | None) -> list[str]:
    """List where to look for a relative path: first where the harness does, then from the task's file up."""
    top = Path(include_path).parent
    around = [str(folder) for folder in Path(task_file).parents if folder.is_relative_to(top)]
    return list(dict.fromkeys(filter(None, [working_folder, *around])))


def members(config: Config) -> Iterator[Config]:
    """Yield the config and, if it is a group, the tasks that it defines inline."""
    yield config
    for member in config["task"] if isinstance(config.get("task"), list) else ():
        if isinstance(member, dict):
            yield from members(member)


def with_data_paths(config: Config, relocate: Relocate) -> Config:
    """Relocate the data paths in `config`, in place. Paths within a data set on the Hub stay as they are."""

    def relocated(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: relocated(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(relocated, value))
        return relocate(value, True) if isinstance(value, str) and "://" not in value else value

    for member in members(config):
        name, options = member.get("dataset_path"), member.get("dataset_kwargs")
        if name in _FILE_LOADERS and isinstance(options, dict):
            key = "data_dir" if options.get("data_dir") else "data_files"
            options[key] = relocated(options.get(key))
        elif isinstance(name, str) and name not in _FILE_LOADERS:
            member["dataset_path"] = relocate(name, name.startswith((".", "/", "~")))
    return config
