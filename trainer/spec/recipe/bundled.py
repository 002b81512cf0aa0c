"""The recipes that ship with podctl."""

from pathlib import Path

from trainer.spec.package import PROJECT

_FOLDER = PROJECT / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {recipe.stem: recipe for recipe in sorted(_FOLDER.glob("*.yml"))}


def bundled_examples() -> dict[str, Path]:
    """Such as `examples/layer.py`, and `examples/layer` for its recipe."""
    files = sorted(path for path in (_FOLDER / "examples").glob("*.*") if path.suffix in (".py", ".yml"))
    return {bundled_name(f"examples/{path.name}"): path for path in files}


def bundled_name(text: str) -> str:
    """`llama`, for `llama.yml` and `recipes/llama.yml` too."""
    return text.removeprefix("recipes/").removesuffix(".yml")


def is_bundled(path: Path) -> bool:
    return path.resolve().parent == _FOLDER.resolve()
