"""Where each value of a recipe was written, for errors and for relative paths."""

from dataclasses import dataclass
from pathlib import Path

from trainer.spec.errors import RequestError
from trainer.spec.recipe.yaml_file import KeyPath


@dataclass(frozen=True)
class Place:
    """Where a value was written."""

    label: str
    folder: Path  # what a relative path in the value starts from
    is_override: bool = False  # meant for this very pod: from `--set`, a `hardware` section or a stored run

    def error(self, message: str, hint: str | None = None) -> RequestError:
        return RequestError(f"{self.label}: {message}", hint=hint)


Places = dict[KeyPath, Place]


def place_of(places: Places, path: KeyPath) -> Place:
    """The key's own place or, if it was never written, that of its nearest parent."""
    return next(places[path[:size]] for size in range(len(path), -1, -1) if path[:size] in places)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def about(path: KeyPath) -> str:
    """How a message about this key starts."""
    return f"{dotted(path)}: " if path else ""
