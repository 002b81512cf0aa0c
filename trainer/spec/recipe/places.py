"""Track where each value of a recipe was written, for error messages and for relative paths."""

from dataclasses import dataclass
from pathlib import Path

from trainer.spec.errors import RequestError
from trainer.spec.recipe.yaml_file import KeyPath


@dataclass(frozen=True)
class Place:
    label: str  # such as `recipe.yml:12` or `--set train.steps`
    folder: Path  # where a relative path in the value starts
    is_override: bool = False  # It comes from `--set`, a `hardware` section, a stage or a stored run.

    def error(self, message: str, hint: str | None = None) -> RequestError:
        return RequestError(f"{self.label}: {message}", hint=hint)


Places = dict[KeyPath, Place]


def place_of(places: Places, path: KeyPath) -> Place:
    """Return the key's place or, if the key was never written, the place of its nearest parent."""
    return next(places[path[:size]] for size in range(len(path), -1, -1) if path[:size] in places)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def about(path: KeyPath) -> str:
    """Return the prefix of an error message about this key."""
    return f"{dotted(path)}: " if path else ""
