"""The files that ship with podctl: the trainer's source, on which cache keys depend, and the recipes."""

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_IN_WHEEL = PACKAGE.parent / "podctl" / "project"
PROJECT = _IN_WHEEL if _IN_WHEEL.is_dir() else PACKAGE.parent  # This holds `uv.lock` and `recipes`.


def source_files() -> list[Path]:
    return sorted(PACKAGE.rglob("*.py"))


def source_digest(*others: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in [*others, *source_files()])).hexdigest()


_RECIPES = PROJECT / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {recipe.stem: recipe for recipe in sorted(_RECIPES.glob("*.yml"))}


def bundled_examples() -> dict[str, Path]:
    """Map names to files. A Python file is `examples/layer.py`, and its recipe is `examples/layer`."""
    files = sorted(path for path in (_RECIPES / "examples").glob("*.*") if path.suffix in (".py", ".yml"))
    return {bundled_name(f"examples/{path.name}"): path for path in files}


def bundled_name(text: str) -> str:
    return text.removeprefix("recipes/").removesuffix(".yml")


def is_bundled(path: Path) -> bool:
    return path.resolve().parent == _RECIPES.resolve()
