"""Read the SOURCE of `data prepare` and `eval`, by the same rules as a source in a recipe."""

import os
import re
from collections.abc import Sequence
from typing import Any

from podctl.runs.origins import FINDER
from trainer.spec.errors import RequestError
from trainer.spec.loader import ResolvedRecipe, stored_recipe

_KEY = "data.sources.0"


def resolve_source(text: str, overrides: Sequence[str], **others: Any) -> ResolvedRecipe:
    """A recipe that holds nothing of note but this source, and `others` of its keys."""
    settings = {"model": {"preset": "llama-tiny"}, **others}
    settings["data"] = {"sources": [_source_of(text)], **others.get("data", {})}
    try:
        return stored_recipe(settings, "SOURCE", [f"{_KEY}.{one}" for one in overrides], FINDER).resolve()
    except RequestError as error:
        hint = None if "indentation" in (error.hint or "") else error.hint
        raise RequestError(re.sub(rf"{_KEY}(\.|: )", "", error.message), hint=hint) from None


def _source_of(text: str) -> dict[str, str]:
    if named := re.fullmatch(r"(?:hf://datasets/|hf:)([\w.-]+(?:/[\w.-]+)?)", text):
        return {"hf": named[1]}
    if named := re.fullmatch(r"(tfds|builtin):(.+)", text):
        return {named[1]: named[2]}
    is_like_hub_name = re.fullmatch(r"\w[\w-]*/[\w-]+", text) and not os.path.exists(text.partition("/")[0])
    return {"hf" if is_like_hub_name else "files": text}
