"""Files that ship with podctl: the trainer's source, the lock, the pin of libtpu and the recipes."""

import os
from pathlib import Path

from trainer.spec import package
from trainer.spec.errors import RequestError, suggest

TRAINER = package.PACKAGE
_IN_WHEEL = Path(__file__).parent / "project"
PROJECT = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[1]
LOCK = PROJECT / "uv.lock"
LIBTPU_PINS = PROJECT / "libtpu.txt"


def _bundled() -> dict[str, Path]:
    return {recipe.stem: recipe for recipe in (PROJECT / "recipes").glob("*.yml")}


def _stem(name: str) -> str:
    return name.removeprefix("recipes/").removesuffix(".yml")


def is_recipe(word: str) -> bool:
    """Whether a word that could be a command is a recipe: a bundled one, or a file that is no program."""
    is_program = word.endswith((".py", ".sh")) or (
        os.access(word, os.X_OK) and not word.endswith((".yml", ".yaml"))
    )
    return _stem(word) in _bundled() or (os.path.isfile(word) and not is_program)


def find_recipe(name: str) -> Path:
    """A file of that name, or else the bundled recipe: `llama`, `llama.yml` or `recipes/llama.yml`."""
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    bundled, stem = _bundled(), _stem(name)
    if stem in bundled:
        return bundled[stem]
    raise RequestError(f"There is no recipe file {name}.", hint=suggest(stem, bundled, "bundled recipes"))
