"""Read the arguments by which a command names its data: a RECIPE, or a single SOURCE."""

import os
import re
from collections.abc import Sequence

from podctl import shipped
from podctl.deploy.hardware import sections_for
from podctl.notices import notify
from podctl.runs.origins import open_recipe
from trainer.spec.recipe.loader import ResolvedRecipe, read_source
from trainer.spec.recipe.places import Places
from trainer.spec.recipe.source import Source


def resolve_recipe(
    name: str, overrides: Sequence[str], stage: str | None, hardware: str | None
) -> ResolvedRecipe:
    """Read the RECIPE of `data preview` and `data check`."""
    draft = open_recipe(shipped.find_recipe(name), overrides).at_stage(stage)
    resolved = draft.resolve(sections_for(hardware) if hardware else ())
    if hardware and not resolved.hardware_sections:
        notify(f"The recipe has no hardware section for {hardware}.")
    for remark in resolved.remarks if resolved.overridden else ():
        notify(remark)
    if resolved.stage and not draft.stage:
        notify(f"This is the first stage, {resolved.stage}. --stage names another.")
    return resolved


def resolve_source(text: str, overrides: Sequence[str]) -> tuple[Source, Places]:
    """Read the SOURCE of `data prepare` and `eval`, by the same rules as a source in a recipe."""
    return read_source(_source_of(text), "SOURCE", overrides)


def _source_of(text: str) -> dict[str, str]:
    if named := re.fullmatch(r"(?:hf://datasets/|hf:)([\w.-]+(?:/[\w.-]+)?)", text):
        return {"hf": named[1]}
    if named := re.fullmatch(r"(tfds|builtin):(.+)", text):
        return {named[1]: named[2]}
    is_like_hub_name = re.fullmatch(r"\w[\w-]*/[\w-]+", text) and not os.path.exists(text.partition("/")[0])
    return {"hf" if is_like_hub_name else "files": text}
