"""The JSON Schema (draft 7) with which an editor completes and checks a recipe file.

A file is only one overlay of a recipe, so no key is required. Only podctl checks rules across several keys.
"""

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic.json_schema import models_json_schema

from trainer.spec.accelerators import PLATFORMS, usual_accelerators
from trainer.spec.families import PRESETS
from trainer.spec.families.family import SIZE_KEYS
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.overlays import NULLABLE_SECTIONS, STAGES, section_of
from trainer.spec.recipe.post_training import TARGETS, Lora
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import Name, OnlyIf, Section
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.stages import Stage, Stages
from trainer.spec.recipe.step import Mesh, Optimizer, Train

Schema = dict[str, Any]

_DEFINITIONS = "#/definitions/"
_NULL: Schema = {"type": "null"}
_NUMBERED = "^[0-9]+$"
_MARKDOWN_LINK = re.compile(r"\[([^]]*)\]\([^)]*\)")
# Pydantic leaves a bound under its own name if it follows a validator.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_CLEARED_BY_NULL = {
    Recipe: (
        *NULLABLE_SECTIONS,
        *("tokenizer", "chat_template_kwargs", "generation_config", "export", "requirements"),
    ),
    Model: (*SIZE_KEYS, "options"),
    Train: ("options",),
    Optimizer: ("options",),
}


class FileKeys(Stages):
    """The keys that the loader takes out of a file before it validates the `Recipe`."""

    extends: Name | None = None
    """A recipe file, or the name of a bundled recipe, whose keys this file overrides."""
    hardware: dict[str, Any] | None = None
    """Overrides that apply only on some pods, under a name such as `cpu`, `tpu`, `v6e` or `v6e-16`.

    The sections that match the pod apply in this order: its platform (`cpu`, `gpu` or `tpu`), its TPU
    family, and its exact accelerator. They apply after all files, so a parent's `cpu` section wins over your
    own top-level keys. `hardware: {cpu: null}` drops the parents' `cpu` sections, and `hardware: null` drops
    all of their sections.
    """


def recipe_json_schema() -> dict[str, Any]:
    definitions = section_schemas()
    file_keys, keys = (definitions.pop(section.__name__)["properties"] for section in (FileKeys, Recipe))
    definitions["Recipe"] = _mapping(keys)
    keys = {key: _key_reference(Recipe, key) for key in keys}
    definitions["HardwareSection"] = _mapping(keys | {STAGES: file_keys[STAGES]})
    definitions["StageKeys"] = _stage_keys(definitions)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "podctl recipe",
        **_mapping(file_keys | keys),
        "definitions": definitions,
    }


def section_schemas() -> dict[str, Schema]:
    """Return each section's schema by its class's name. A key's `anyOf` lists the forms that it takes."""
    roots = (Recipe, FileKeys)
    _, generated = models_json_schema(
        [(root, "validation") for root in roots], ref_template=_DEFINITIONS + "{model}"
    )
    schemas = {}
    for section in dict.fromkeys(inner for root in roots for inner in _sections_in(root)):
        keys = generated["$defs"][section.__name__]["properties"]
        schemas[section.__name__] = _mapping({key: _key(section, key, keys[key]) for key in keys})
    return schemas


def _sections_in(section: type[Section]) -> Iterator[type[Section]]:
    yield section
    for field in section.model_fields.values():
        if inner := section_of(field.annotation):
            yield from _sections_in(inner)


def _key(section: type[Section], key: str, generated: Schema) -> Schema:
    forms = _written_forms(section, key, _forms(generated))
    if key in _CLEARED_BY_NULL.get(section, ()):
        forms.append(_NULL)
    # A later overlay changes single items of a list by their numbers, as in `sources: {0: {text: body}}`.
    forms += [_numbered(form["items"]) for form in forms if "items" in form]
    schema = {"description": _MARKDOWN_LINK.sub(r"\1", describe(section, key).summary), "anyOf": forms}
    if not isinstance(generated.get("default"), dict | None):
        schema["default"] = generated["default"]
    return schema


def _forms(generated: Schema) -> list[Schema]:
    """Flatten Pydantic's schema of a value into its alternatives."""
    if "anyOf" in generated:
        return [form for inner in generated["anyOf"] for form in _forms(inner)]
    form = {_BOUNDS.get(word, word): value for word, value in generated.items()}
    for word in ("items", "additionalProperties"):
        if isinstance(inner := form.get(word), dict):
            form[word] = {} if inner.get("$ref", "").endswith("JsonValue") else _forms(inner)[0]
    return [{word: value for word, value in form.items() if word not in ("title", "default")}]


def _written_forms(section: type[Section], key: str, forms: list[Schema]) -> list[Schema]:
    """Add the shorthands that validators accept, and the choices that only validators know."""
    target, boolean = {"enum": list(TARGETS)}, {"type": "boolean"}
    names: list[Schema] = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
    accelerators = [accelerator.name for accelerator in usual_accelerators()]
    special: dict[tuple[type[Section], str], list[Schema]] = {
        (FileKeys, "hardware"): [_hardware(), _NULL],
        (Stage, "set"): [_reference("StageKeys"), _NULL],
        (Stage, "eval"): [*names, _reference(Eval.__name__), _NULL],
        (Stage, "export"): [boolean, {"type": "string"}, _NULL],
        (Recipe, "accelerator"): [{"type": "string", "examples": accelerators}, _NULL],
        (Recipe, "mesh"): [{"enum": ["auto"]}, *forms],
        (Train, "accumulation"): [{"enum": ["auto"]}, *forms],
        (Model, "preset"): [{"enum": list(PRESETS)}, _NULL],
        (Source, "weight"): [forms[0], _numbered(forms[0])],
        (Lora, "targets"): [target, forms[0] | {"items": target}],
        (Train, "skip_spikes"): [boolean, *forms],
        (Eval, "tasks"): [*forms, {"type": "string"}],
        **{(Mesh, axis): [forms[0] | {"minimum": 1}, {"enum": [-1]}] for axis in Mesh.model_fields},
    }
    return special.get((section, key), forms)


def _hardware() -> Schema:
    names = (name for tpu in usual_accelerators() for name in (tpu.name, tpu.cloud_name))
    families = list(dict.fromkeys(name.partition("-")[0] for name in names))
    settings = {"anyOf": [_reference("HardwareSection"), _NULL]}
    return _mapping(dict.fromkeys((*PLATFORMS, *families), settings)) | {
        "patternProperties": {f"^({'|'.join(families)})-[1-9][0-9]*$": settings}
    }


def _stage_keys(definitions: dict[str, Schema]) -> Schema:
    """A stage's `set` also takes dotted keys. Those with a list item's number in them need patterns."""
    named: dict[str, Schema] = {}
    patterns: dict[str, Schema] = {}

    def add(path: list[str], schema: Schema) -> None:
        if any(part.startswith(("[", ".")) for part in path):
            patterns["^" + r"\.".join(path) + "$"] = schema
        else:
            named[".".join(path)] = schema

    def walk(section: type[Section], prefix: list[str]) -> None:
        for key, field in section.fields_by_key().items():
            path, forms = [*prefix, key], definitions[section.__name__]["properties"][key]["anyOf"]
            add(path, _key_reference(section, key))
            for form in forms:
                if "patternProperties" in form:
                    add(path := [*path, "[0-9]+"], form["patternProperties"][_NUMBERED])
                elif form.get("type") == "object":
                    add([*path, ".+"], {})
            if inner := section_of(field.annotation):
                walk(inner, path)

    walk(Recipe, [])
    return _mapping(named) | {"patternProperties": patterns}


def _mapping(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _numbered(values: Schema) -> Schema:
    return {"type": "object", "patternProperties": {_NUMBERED: values}, "additionalProperties": False}


def _reference(name: str) -> Schema:
    return {"$ref": _DEFINITIONS + name}


def _key_reference(section: type[Section], key: str) -> Schema:
    return _reference(f"{section.__name__}/properties/{key}")


class Description(NamedTuple):
    summary: str  # the first paragraph on one line, followed by the key's conditions
    details: str  # the other paragraphs, in Markdown


def describe(section: type[Section], key: str) -> Description:
    name = next(name for name, field in section.model_fields.items() if key == (field.alias or name))
    docstrings = (attribute_docstrings(base) for base in section.__mro__ if issubclass(base, Section))
    summary, _, details = next((texts[name] for texts in docstrings if name in texts), "").partition("\n\n")
    if conditions := " and ".join(condition.when for condition in OnlyIf.of(section.model_fields[name])):
        summary += f" It applies only if {conditions}."
    return Description(" ".join(summary.split()), details)


@functools.cache
def attribute_docstrings(owner: type) -> dict[str, str]:
    """Map each annotated attribute in the class's own body to the string that follows it.

    Pydantic's `use_attribute_docstrings` would do this too, but it parses the source at every start.
    """
    (definition,) = ast.parse(inspect.getsource(owner)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(attribute.target): inspect.cleandoc(str(after.value.value))
        for attribute, after in itertools.pairwise(definition.body)
        if isinstance(attribute, ast.AnnAssign)
        and isinstance(after, ast.Expr)
        and isinstance(after.value, ast.Constant)
    }
