"""From a recipe file and `--set` values to a checked `Recipe`, with each value's place kept for errors."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from trainer.spec.accelerators import canonical_hardware_name
from trainer.spec.errors import RequestError, suggest
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.inheriting import inherit, keys_from, without_replaced_model
from trainer.spec.recipe.keys import all_keys, unknown_keys
from trainer.spec.recipe.origins import Finder, Origin, find_origin
from trainer.spec.recipe.parts import ModelSpec, NamedFiles
from trainer.spec.recipe.paths import anchor_path, anchor_paths, source_paths
from trainer.spec.recipe.places import Place, Places, about, dotted, place_of
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import InvalidValue, Section
from trainer.spec.recipe.yaml_file import MAX_DEPTH, KeyPath, parse_yaml
from trainer.spec.text import read_text

S = TypeVar("S", bound=Section)

MAX_EXTENDS = 10
_ALONE = Finder()
_FILE_KEYS = ("extends", "hardware")
_SECTIONS = ("model", "data", "dpo", "rl", "train", "optimizer", "checkpoint", "tracking")


@dataclass(frozen=True)
class _Layer:
    settings: dict[Any, Any]
    places: Places


@dataclass(frozen=True)
class ResolvedRecipe:
    recipe: Recipe
    hardware_sections: list[str]
    places: Places

    def place_of(self, *path: str | int) -> Place:
        return place_of(self.places, path)

    @property
    def files(self) -> NamedFiles:
        recipe, scorer = self.recipe, self.recipe.reward_model
        return NamedFiles(
            self.places,
            sources=recipe.data.sources_by_key,
            models={("model",): recipe.model, **({("rl", "reward_model"): scorer} if scorer else {})},
            tokenizer=recipe.tokenizer,
            chat_template=recipe.chat_template,
            reward_function=recipe.reward_function,
            eval=recipe.eval,
        )


@dataclass(frozen=True)
class RecipeDraft:
    """A recipe whose keys are all known, before the pod's hardware is."""

    base: list[_Layer]
    hardware: list[tuple[str, _Layer]]
    overrides: list[_Layer]
    finder: Finder

    def resolve(self, hardware_names: Sequence[str] = ()) -> ResolvedRecipe:
        """Merge the base, then the sections with these names in this order, then the overrides."""
        chosen = [(name, layer) for name in hardware_names for key, layer in self.hardware if key == name]
        settings: dict[Any, Any] = {}
        places: Places = {}
        for layer in (*self.base, *(layer for _, layer in chosen), *self.overrides):
            settings = _merge(
                without_replaced_model(settings, layer.settings), layer.settings, (), layer, places
            )
        places[()] = self.base[-1].places[()]

        def find(name: str, key: KeyPath) -> Origin:
            return find_origin(name, place_of(places, key).folder, self.finder)

        try:
            recipe = Recipe.model_validate(inherit(settings, find))
        except InvalidValue as error:
            raise place_of(places, tuple(error.key.split("."))).error(
                f"{error.key}: {error}.", error.hint
            ) from None
        except ValidationError as error:
            raise _value_error(error, places) from None
        names = list(dict.fromkeys(name for name, _ in chosen))
        return ResolvedRecipe(anchor_paths(recipe, places), names, places)


def read_recipe(path: Path, overrides: Sequence[str] = (), finder: Finder = _ALONE) -> RecipeDraft:
    base: list[_Layer] = []
    hardware: list[tuple[str, _Layer]] = []
    for file in _read_with_parents(path, ()):
        own = _Layer({key: file.settings[key] for key in file.settings if key not in _FILE_KEYS}, file.places)
        base.append(_checked(own, also_valid=_FILE_KEYS))
        hardware += _hardware_sections(file)
    return RecipeDraft(base, hardware, [_override(text) for text in overrides], finder)


def stored_recipe(
    settings: dict[str, Any], label: str, overrides: Sequence[str] = (), finder: Finder = _ALONE
) -> RecipeDraft:
    """A draft from `Recipe.to_settings`."""
    layer = _Layer(settings, {(): Place(label, Path.cwd(), is_override=True)})
    return RecipeDraft([_checked(layer)], [], [_override(text) for text in overrides], finder)


def read_source(settings: dict[str, Any], label: str, overrides: Sequence[str]) -> tuple[Source, Places]:
    """One source on its own, by the same rules as in a recipe."""
    given = _Layer(settings, {(): Place(label, Path.cwd(), is_override=True)})
    places: Places = {}
    merged: dict[str, Any] = {}
    for layer in (given, *(_override(text, Source) for text in overrides)):
        merged = _merge(merged, layer.settings, (), layer, places)
    source = _validated(Source, merged, places)
    return source.model_copy(update=source_paths(source, (), places)), places | given.places


def read_model(origin: Origin, label: str) -> ModelSpec:
    """The origin as it is."""
    settings = keys_from(origin) | {"is_scorer": origin.is_scorer}
    return _validated(ModelSpec, settings, {(): Place(label, Path.cwd())})


def read_eval(settings: Mapping[str, Any], label: str) -> Eval:
    """An `eval` section on its own."""
    section = _validated(Eval, settings, {(): Place(label, Path.cwd())})
    folder = section.include_path and anchor_path(section.include_path, Path.cwd())
    return section.model_copy(update={"include_path": folder})


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> list[_Layer]:
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document.value, dict):
        raise RequestError(f"{path}: a recipe is a mapping of keys.", hint="It needs model and data.sources.")
    folder = path.absolute().parent
    places = {keys: Place(f"{path}:{line}", folder) for keys, line in document.lines.items()}
    layer = _Layer(document.value, {**places, (): Place(str(path), folder)})
    parent = document.value.get("extends")
    if parent is None:
        return [layer]
    place = place_of(layer.places, ("extends",))
    parent_path = path.parent / os.path.expanduser(str(parent))
    if not os.path.isfile(parent_path):
        raise place.error(
            f"extends: there is no file {parent_path}.", "The path starts at this recipe's folder."
        )
    children = (*children, path.resolve())
    if parent_path.resolve() in children:
        raise place.error(f"extends: {parent} leads back to this recipe.", "Remove one link of the loop.")
    if len(children) > MAX_EXTENDS:
        raise place.error(f"extends: the chain is longer than the limit of {MAX_EXTENDS} files.")
    return [*_read_with_parents(parent_path, children), layer]


def _hardware_sections(file: _Layer) -> list[tuple[str, _Layer]]:
    sections = file.settings.get("hardware") or {}
    if not isinstance(sections, dict):
        raise place_of(file.places, ("hardware",)).error(
            "hardware: should map names such as cpu to settings."
        )
    found = []
    for key, settings in sections.items():
        prefix = ("hardware", str(key))
        place = replace(place_of(file.places, prefix), is_override=True)
        try:
            name = canonical_hardware_name(str(key))
        except RequestError:
            hint = "Use cpu, gpu, tpu, a family such as v4, or an accelerator such as v4-64."
            raise place.error(f"unknown hardware '{key}'.", hint) from None
        if not isinstance(settings or {}, dict):
            raise place.error(f"hardware.{key}: should be a mapping of recipe keys.")
        places = {
            path[2:]: replace(inner, is_override=True)
            for path, inner in file.places.items()
            if path[:2] == prefix
        }
        found.append((name, _checked(_Layer(settings or {}, {**places, (): place}))))
    return found


def _override(text: str, section: type[Section] = Recipe) -> _Layer:
    key, equals, value = text.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise RequestError(f"--set {text}: expected KEY=VALUE.", hint="For example: --set train.steps=100")
    label = f"--set {key}"
    settings = parse_yaml(value, label).value
    for part in reversed(parts):
        settings = {int(part) if part.isdecimal() and len(part) < 9 else part: settings}
    return _checked(_Layer(settings, {(): Place(label, Path.cwd(), is_override=True)}), section=section)


def _checked(layer: _Layer, also_valid: Sequence[str] = (), section: type[Section] = Recipe) -> _Layer:
    """Refuse unknown keys in every layer, including the layers that this launch will not use."""
    for path, valid in unknown_keys(layer.settings, section):
        word = str(path[-1])
        hint = suggest(word, [*valid, *(also_valid if len(path) == 1 else ())], "keys")
        if elsewhere := next((keys for keys in all_keys(section) if keys[-1] == word), None):
            hint = f"Did you mean '{dotted(elsewhere)}'? Check the indentation."
        raise place_of(layer.places, path).error(f"unknown key '{dotted(path)}'.", hint)
    # YAML reads a section whose keys are all commented out as null.
    kept = {key: value for key, value in layer.settings.items() if value is not None or key not in _SECTIONS}
    return _Layer(kept, layer.places)


def _merge(old: Any, new: Any, path: KeyPath, layer: _Layer, places: Places) -> Any:
    """Mappings merge and anything else is replaced. Updates `places` to match."""
    place = places[path] = place_of(layer.places, path)
    if isinstance(old, list) and isinstance(new, dict) and new and all(type(key) is int for key in new):
        items = list(old)
        for index, value in new.items():
            if not 0 <= index < len(items):
                raise place.error(
                    f"{dotted(path)} has no item {index}.", f"It has {len(items)}, counted from 0."
                )
            items[index] = _merge(items[index], value, (*path, index), layer, places)
        return items
    if isinstance(old, dict) and isinstance(new, dict):
        merged = {key: _merge(old.get(key), value, (*path, key), layer, places) for key, value in new.items()}
        return {**old, **merged}
    for stale in [keys for keys in places if keys[: len(path)] == path and keys != path]:
        del places[stale]
    _record_places(new, path, layer, places)
    return copy.deepcopy(new)


def _record_places(value: Any, path: KeyPath, layer: _Layer, places: Places) -> None:
    places[path] = place_of(layer.places, path)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _record_places(item, (*path, key), layer, places)


def _validated(section: type[S], settings: Mapping[str, Any], places: Places) -> S:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise _value_error(error, places) from None


def _value_error(error: ValidationError, places: Places) -> RequestError:
    first = error.errors()[0]
    path: KeyPath = first["loc"]
    cause = first.get("ctx", {}).get("error")
    hint = None
    if isinstance(cause, InvalidValue):
        path, message, hint = (*path, *filter(None, cause.key.split("."))), str(cause), cause.hint
    elif first["type"] == "missing":
        message, hint = "missing", "Add it to the recipe."
    else:
        expected = (
            "should be a mapping of keys" if first["type"] == "model_type" else str(cause or first["msg"])
        )
        expected = expected.removeprefix("Input ").partition(", unable to")[0]
        given = "empty" if first["input"] is None else f"{first['input']!r:.60}"
        message = f"{expected}, but is {given}"
        if first["type"] == "string_type" and not isinstance(first["input"], dict | list | None):
            hint = "Put quotes around it."
    return place_of(places, path).error(f"{about(path)}{message}.", hint)
