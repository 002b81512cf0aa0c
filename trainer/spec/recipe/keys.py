"""Walk the recipe's schema: which keys exist under which."""

from collections.abc import Iterator
from typing import Any, get_args

from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import Section
from trainer.spec.recipe.yaml_file import KeyPath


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
