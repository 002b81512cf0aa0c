"""Make a recipe's input paths absolute. A relative path starts at the folder of the file that names it."""

import functools
import glob
import os
from pathlib import Path
from typing import Any, cast

from trainer.spec.recipe.places import Place, Places, place_of
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.user_code import read_requirements, split_function
from trainer.spec.recipe.yaml_file import KeyPath
from trainer.spec.sources.files import PLAIN_TEMPLATE, is_url


def anchor_paths(recipe: Recipe, places: Places) -> Recipe:
    settings = recipe.to_settings()

    def section_at(path: KeyPath) -> dict[Any, Any]:
        return functools.reduce(lambda inner, key: inner[key], path, cast(Any, settings))

    def anchor(*path: str) -> None:
        section = section_at(path[:-1])
        section[path[-1]] = anchor_path(section[path[-1]], place_of(places, path).folder)

    for path, source in recipe.data.sources_by_key.items():
        section_at(path).update(source_paths(source, path, places))
    # The reward function is anchored even if the task does not call it.
    for path, name in (recipe.own_code | {("rl", "reward_function"): recipe.rl.reward_function}).items():
        if name:
            section_at(path[:-1])[path[-1]] = _anchor_function(name, place_of(places, path))
    if isinstance(recipe.requirements, str):
        anchor("requirements")
        settings["requirements"] = read_requirements(Path(settings["requirements"]))
    if recipe.chat_template and recipe.chat_template != PLAIN_TEMPLATE:
        anchor("chat_template")
    if recipe.eval and recipe.eval.include_path:
        anchor("eval", "include_path")
    if (parent := recipe.checkpoint.branch_from) and not (is_url(parent) or parent.startswith("~")):
        anchor("checkpoint", "branch_from")
    settings["tokenizer"] = anchor_tokenizer(recipe.tokenizer, place_of(places, ("tokenizer",)).folder)
    return Recipe.model_validate(settings)


def source_paths(source: Source, path: KeyPath, places: Places) -> dict[str, str]:
    """Return the source's keys that hold local paths, with those paths made absolute."""
    anchored = {}
    if source.files and not is_url(source.files):
        anchored["files"] = _anchor_pattern(source.files, place_of(places, (*path, "files")).folder)
    if source.tfds and not is_url(source.tfds):
        anchored["tfds"] = anchor_path(source.tfds, place_of(places, (*path, "tfds")).folder)
    if source.transform:
        anchored["transform"] = _anchor_function(source.transform, place_of(places, (*path, "transform")))
    return anchored


def anchor_tokenizer(name: str, folder: Path) -> str:
    """A Hub id stays as it is."""
    path = anchor_path(name, folder)
    is_path = name.startswith((".", "~")) or name.endswith((".json", ".model")) or os.path.exists(path)
    return path if is_path and name != "bytes" and not is_url(name) else name


def anchor_path(path: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(path))


def _anchor_function(name: str, place: Place) -> str:
    file, function = split_function(name)
    return f"{anchor_path(file, place.folder)}:{function}"


def _anchor_pattern(pattern: str, folder: Path) -> str:
    pattern = os.path.expanduser(pattern)
    if os.path.exists(folder / pattern):
        return glob.escape(os.path.normpath(folder / pattern))
    return os.path.normpath(os.path.join(glob.escape(str(folder)), pattern))
