"""Read the SOURCE of `data prepare` and `eval`, by the same rules as a source in a recipe."""

import os
import re
from collections.abc import Sequence

from trainer.spec.recipe.data import Source
from trainer.spec.recipe.loader import read_source
from trainer.spec.recipe.places import Places


def resolve_source(text: str, overrides: Sequence[str]) -> tuple[Source, Places]:
    return read_source(_source_of(text), "SOURCE", overrides)


def _source_of(text: str) -> dict[str, str]:
    if named := re.fullmatch(r"(?:hf://datasets/|hf:)([\w.-]+(?:/[\w.-]+)?)", text):
        return {"hf": named[1]}
    if named := re.fullmatch(r"(tfds|builtin):(.+)", text):
        return {named[1]: named[2]}
    is_like_hub_name = re.fullmatch(r"\w[\w-]*/[\w-]+", text) and not os.path.exists(text.partition("/")[0])
    return {"hf" if is_like_hub_name else "files": text}
