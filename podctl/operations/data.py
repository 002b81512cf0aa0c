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
    if resolved.overridden:
        for remark in resolved.remarks:
            notify(remark)
    if resolved.stage and not draft.stage:
        notify(f"This is the first stage, {resolved.stage}. --stage names another.")
    return resolved


def resolve_source(text: str, overrides: Sequence[str]) -> tuple[Source, Places]:
    """Read the SOURCE of `data prepare` and `eval`, by the same rules as a source in a recipe."""
    if match := re.fullmatch(r"(?:hf://datasets/|hf:)([\w.-]+(?:/[\w.-]+)?)", text):
        source = {"hf": match[1]}
    elif match := re.fullmatch(r"(tfds|builtin):(.+)", text):
        source = {match[1]: match[2]}
    elif re.fullmatch(r"\w[\w-]*/[\w-]+", text) and not os.path.exists(text.partition("/")[0]):
        source = {"hf": text}
    else:
        source = {"files": text}
    return read_source(source, "SOURCE", overrides)
