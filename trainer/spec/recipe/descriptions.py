"""Read the docstring under each key of a section, for the JSON Schema and the recipe reference.

Pydantic's `use_attribute_docstrings` would do this too, but it parses the source at every start.
"""

import ast
import functools
import inspect
import itertools
from typing import NamedTuple

from trainer.spec.recipe.section import OnlyIf, Section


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
    """Map each annotated attribute in the class's own body to the string that follows it."""
    (definition,) = ast.parse(inspect.getsource(owner)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(attribute.target): inspect.cleandoc(str(after.value.value))
        for attribute, after in itertools.pairwise(definition.body)
        if isinstance(attribute, ast.AnnAssign)
        and isinstance(after, ast.Expr)
        and isinstance(after.value, ast.Constant)
    }
