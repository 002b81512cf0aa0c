"""Files that ship with podctl: the trainer's source, the lock and the recipes."""

from pathlib import Path

from trainer.spec import errors
from trainer.spec.errors import RequestError, suggest

TRAINER = Path(errors.__file__).parents[1]
_IN_WHEEL = Path(__file__).parent / "project"
PROJECT = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[1]
LOCK = PROJECT / "uv.lock"


def find_recipe(name: str) -> Path:
    """A file of that name, or else the bundled recipe: `llama`, `llama.yml` or `recipes/llama.yml`."""
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    bundled = {recipe.stem: recipe for recipe in (PROJECT / "recipes").glob("*.yml")}
    stem = name.removeprefix("recipes/").removesuffix(".yml")
    if stem in bundled:
        return bundled[stem]
    raise RequestError(f"There is no recipe file {name}.", hint=suggest(stem, bundled, "bundled recipes"))
