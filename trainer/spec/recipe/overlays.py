"""A recipe is a stack of overlays: files, hardware sections and `--set` values. Read and merge them."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import ValidationError

from trainer.spec.accelerators import canonical_hardware_name
from trainer.spec.errors import RequestError, nearest, suggest
from trainer.spec.package import bundled_name, bundled_recipes, is_bundled
from trainer.spec.recipe.places import Place, Places, about, dotted, place_of
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import InvalidValue, Section
from trainer.spec.recipe.yaml_file import MAX_DEPTH, KeyPath, parse_yaml
from trainer.spec.text import read_text

S = TypeVar("S", bound=Section)

STAGES = "stages"
NULLABLE_SECTIONS = ("model", "data", "dpo", "rl", "train", "optimizer", "checkpoint", "tracking")


@dataclass(frozen=True)
class Overlay:
    settings: dict[Any, Any]
    places: Places

    @property
    def label(self) -> str:
        return self.places[()].label


def leaves(value: Any, path: KeyPath = (), *, into_lists: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of each key that has no keys below it."""
    if into_lists and isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, (*path, key), into_lists=into_lists)
    elif path:
        yield path, value


def value_at(settings: Any, path: KeyPath) -> Any:
    for key in path:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def nested(key: str, value: Any) -> dict[Any, Any]:
    """`a.0.b` and 1 give `{a: {0: {b: 1}}}`."""
    for part in reversed(key.split(".")):
        value = {int(part) if part.isdecimal() and len(part) < 9 else part: value}
    return value


def places_under(places: Places, prefix: KeyPath) -> Places:
    """Return the places for an overlay that is made from the part of a file below `prefix`."""
    inside = {path[len(prefix) :]: place for path, place in places.items() if path[: len(prefix)] == prefix}
    return {
        path: replace(place, is_override=True)
        for path, place in {(): place_of(places, prefix), **inside}.items()
    }


def override(text: str, section: type[Section] = Recipe, option: str = "--set") -> Overlay:
    key, equals, value = text.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise RequestError(f"{option} {text}: expected KEY=VALUE.", hint="For example: --set train.steps=100")
    label = f"{option} {key}"
    settings = nested(key.strip(), parse_yaml(value, label).value)
    overlay = Overlay(settings, {(): Place(label, Path.cwd(), is_override=True)})
    return checked(overlay, (STAGES,) if section is Recipe else (), section)


def checked(overlay: Overlay, also_valid: Sequence[str] = (), section: type[Section] = Recipe) -> Overlay:
    """Refuse unknown keys. Every overlay is checked, even one that this launch will not use."""
    settings = {key: value for key, value in overlay.settings.items() if key not in also_valid}
    for path, valid in unknown_keys(settings, section):
        word = str(path[-1])
        hint = suggest(word, [*valid, *(also_valid if len(path) == 1 else ())], "keys")
        place = place_of(overlay.places, path)
        if elsewhere := min((keys for keys in all_keys(section) if keys[-1] == word), key=len, default=None):
            hint = f"Did you mean '{dotted(elsewhere)}'?"
            if not place.is_override:
                hint += " Check the indentation."
        raise place.error(f"unknown key '{dotted(path)}'.", hint)
    # YAML reads a section whose keys are all commented out as null.
    kept = {
        key: value
        for key, value in overlay.settings.items()
        if value is not None or key not in NULLABLE_SECTIONS
    }
    return Overlay(kept, overlay.places)


def merge(old: Any, new: Any, path: KeyPath, overlay: Overlay, places: Places) -> Any:
    """Merge `new` into `old`: mappings merge, and anything else is replaced. Update `places` to match."""
    place = places[path] = place_of(overlay.places, path)
    if isinstance(old, list) and isinstance(new, dict) and new and all(type(key) is int for key in new):
        items = list(old)
        for index, value in new.items():
            if not 0 <= index < len(items):
                raise place.error(
                    f"{dotted(path)} has no item {index}.", f"It has {len(items)}, counted from 0."
                )
            items[index] = merge(items[index], value, (*path, index), overlay, places)
        return items
    if isinstance(old, dict) and isinstance(new, dict):
        merged = {
            key: merge(old.get(key), value, (*path, key), overlay, places) for key, value in new.items()
        }
        return {**old, **merged}
    for stale in [keys for keys in places if keys[: len(path)] == path and keys != path]:
        del places[stale]
    _record_places(new, path, overlay, places)
    return copy.deepcopy(new)


def _record_places(value: Any, path: KeyPath, overlay: Overlay, places: Places) -> None:
    places[path] = place_of(overlay.places, path)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _record_places(item, (*path, key), overlay, places)


def validated(section: type[S], settings: Mapping[str, Any], places: Places) -> S:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise value_error(error, places) from None


def value_error(error: ValidationError, places: Places) -> RequestError:
    first = error.errors()[0]
    path: KeyPath = first["loc"]
    cause = first.get("ctx", {}).get("error")
    hint = None
    if isinstance(cause, InvalidValue):
        path, message, hint = (*path, *filter(None, cause.key.split("."))), str(cause), cause.hint
    elif first["type"] == "string_pattern_mismatch" and path[-1] == "name":
        message = f"cannot be {first['input']!r:.80}"
        hint = "Use up to 63 letters, digits, '.', '_' and '-', starting with a letter or a digit."
    elif first["type"] == "missing":
        message, hint = "missing", "Add it to the recipe."
    else:
        expected = (
            "should be a mapping of keys" if first["type"] == "model_type" else str(cause or first["msg"])
        )
        expected = expected.removeprefix("Input ").partition(", unable to")[0]
        actual = "empty" if first["input"] is None else f"{first['input']!r:.60}"
        message = f"{expected}, but is {actual}"
        if first["type"] == "string_type" and not isinstance(first["input"], dict | list | None):
            hint = "Put quotes around it."
    return place_of(places, path).error(f"{about(path)}{message}.", hint)


def section_of(annotation: Any) -> type[Section] | None:
    """Return the section in a field's type, looking inside lists and unions."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def all_keys(section: type[Section] = Recipe, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, field in section.fields_by_key().items():
        yield (*prefix, key)
        if inner := section_of(field.annotation):
            yield from all_keys(inner, (*prefix, key))


def unknown_keys(
    value: Any, section: type[Section] | None = Recipe, prefix: KeyPath = ()
) -> Iterator[tuple[KeyPath, list[str]]]:
    """Yield each key that the schema lacks, with the keys that are valid in its place."""
    if section is None:
        return
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from unknown_keys(item, section, (*prefix, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            if field := section.fields_by_key().get(key):
                yield from unknown_keys(item, section_of(field.annotation), (*prefix, key))
            elif isinstance(key, int):  # This is a list index, as in `--set data.sources.0.text=…`.
                yield from unknown_keys(item, section, (*prefix, key))
            else:
                yield (*prefix, str(key)), list(section.fields_by_key())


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
