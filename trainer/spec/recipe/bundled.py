"""The recipes that ship with podctl."""

from pathlib import Path

from trainer.spec.package import PROJECT

_FOLDER = PROJECT / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {recipe.stem: recipe for recipe in sorted(_FOLDER.glob("*.yml"))}


def bundled_examples() -> dict[str, Path]:
    """Map names to files. A Python file is `examples/layer.py`, and its recipe is `examples/layer`."""
    files = sorted(path for path in (_FOLDER / "examples").glob("*.*") if path.suffix in (".py", ".yml"))
    return {bundled_name(f"examples/{path.name}"): path for path in files}


def bundled_name(text: str) -> str:
    return text.removeprefix("recipes/").removesuffix(".yml")


def is_bundled(path: Path) -> bool:
    return path.resolve().parent == _FOLDER.resolve()
