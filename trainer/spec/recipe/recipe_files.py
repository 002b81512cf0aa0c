"""Read a recipe file, and the files that it extends, as overlays."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainer.spec.accelerators import canonical_hardware_name
from trainer.spec.errors import RequestError, nearest
from trainer.spec.recipe.bundled import bundled_name, bundled_recipes, is_bundled
from trainer.spec.recipe.overlays import STAGES, Overlay, checked, places_under
from trainer.spec.recipe.places import Place, place_of
from trainer.spec.recipe.yaml_file import parse_yaml
from trainer.spec.text import read_text

MAX_EXTENDS = 10
_FILE_KEYS = ("extends", "hardware")


class RecipeFiles(NamedTuple):
    base: list[Overlay]  # the parents first
    hardware: list[tuple[str, Overlay]]  # each hardware section, with its name
    by_user: list[Overlay]  # the overlays in `base` that are not bundled recipes


def read_files(path: Path) -> RecipeFiles:
    files = RecipeFiles([], [], [])
    for source, file in _read_with_parents(path, ()):
        checked_file = checked(file, also_valid=(*_FILE_KEYS, STAGES))
        settings = {key: value for key, value in checked_file.settings.items() if key not in _FILE_KEYS}
        files.base.append(Overlay(settings, file.places))
        if not is_bundled(source):
            files.by_user.append(files.base[-1])
        if file.settings.get("hardware", {}) is None:
            files.hardware.clear()
        for name, overlay in _hardware_sections(file):
            if overlay:
                files.hardware.append((name, overlay))
            else:
                files.hardware[:] = [section for section in files.hardware if section[0] != name]
    return files


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> list[tuple[Path, Overlay]]:
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document.value, dict):
        raise RequestError(f"{path}: a recipe is a mapping of keys.", hint="It needs model and data.sources.")
    folder = path.absolute().parent
    places = {keys: Place(f"{path}:{line}", folder) for keys, line in document.lines.items()}
    overlay = Overlay(document.value, {**places, (): Place(str(path), folder)})
    parent = document.value.get("extends")
    if parent is None:
        return [(path, overlay)]
    place = place_of(overlay.places, ("extends",))
    parent_path = _find_parent(str(parent), path, place)
    children = (*children, path.resolve())
    if parent_path.resolve() in children:
        raise place.error(f"extends: {parent} leads back to this recipe.", "Remove one link of the loop.")
    if len(children) > MAX_EXTENDS:
        raise place.error(f"extends: the chain is longer than the limit of {MAX_EXTENDS} files.")
    return [*_read_with_parents(parent_path, children), (path, overlay)]


def _find_parent(name: str, child: Path, place: Place) -> Path:
    """A file wins over a bundled recipe, unless it is the child itself."""
    path, bundled = child.parent / os.path.expanduser(name), bundled_recipes()
    is_file = os.path.isfile(path)
    if bundled_name(name) in bundled and (not is_file or path.samefile(child)):
        return bundled[bundled_name(name)]
    if not is_file:
        near = nearest(bundled_name(name), bundled)
        raise place.error(
            f"extends: there is no file {path}.",
            f"Did you mean the bundled recipe '{near}'?"
            if near
            else "The path starts at this recipe's folder. `podctl recipes` lists the bundled ones.",
        )
    return path


def _hardware_sections(file: Overlay) -> Iterator[tuple[str, Overlay | None]]:
    """Yield each section with its name. A section of None clears the parents' sections of that name."""
    sections = file.settings.get("hardware") or {}
    if not isinstance(sections, dict):
        raise place_of(file.places, ("hardware",)).error(
            "hardware: should map names such as cpu to settings."
        )
    for key, settings in sections.items():
        places = places_under(file.places, ("hardware", str(key)))
        try:
            name = canonical_hardware_name(str(key))
        except RequestError:
            hint = "Use cpu, gpu, tpu, a family such as v4, or an accelerator such as v4-64."
            raise places[()].error(f"unknown hardware '{key}'.", hint) from None
        if not isinstance(settings or {}, dict):
            raise places[()].error(f"hardware.{key}: should be a mapping of recipe keys.")
        yield name, None if settings is None else checked(Overlay(settings or {}, places), (STAGES,))
