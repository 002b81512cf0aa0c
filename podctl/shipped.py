"""Files that ship with podctl: the trainer's source, the lock, the pin of libtpu and the recipes."""

import os
from pathlib import Path

from trainer.spec import package
from trainer.spec.errors import RequestError, suggest
from trainer.spec.package import bundled_examples, bundled_name, bundled_recipes

TRAINER = package.PACKAGE
PROJECT = package.PROJECT
LOCK = PROJECT / "uv.lock"
LIBTPU_PINS = PROJECT / "libtpu.txt"


def is_recipe(word: str) -> bool:
    """Tell a recipe from a command. A recipe is a bundled one, or any file that is not a program."""
    is_program = word.endswith((".py", ".sh")) or (
        os.access(word, os.X_OK) and not word.endswith((".yml", ".yaml"))
    )
    return bundled_name(word) in bundled_recipes() or (os.path.isfile(word) and not is_program)


def find_recipe(name: str) -> Path:
    """Return the file `name`, or else the bundled recipe that `llama` or `recipes/llama.yml` would name."""
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    examples = {key: file for key, file in bundled_examples().items() if file.suffix == ".yml"}
    bundled, stem = bundled_recipes() | examples, bundled_name(name)
    if stem in bundled:
        return bundled[stem]
    raise RequestError(f"There is no recipe file {name}.", hint=suggest(stem, bundled, "bundled recipes"))
