"""Reduce a recipe to the keys from which its programs are compiled."""

from collections.abc import Iterable
from typing import TypeVar

from trainer.spec.recipe.data import Rows
from trainer.spec.recipe.section import Section
from trainer.spec.recipe.step import SCHEDULE_KEYS, Optimizer, StepSpec, Train

S = TypeVar("S", bound=Section)

# The host works out each step's learning rate.
_HOST_KEYS = {*SCHEDULE_KEYS, "from_current_rate"}


def compiled_settings(recipe: StepSpec) -> StepSpec:
    """The other keys are deleted and not reset, so that no program can depend on one unnoticed."""
    parts = {
        "data": _only(recipe.data, Rows.model_fields),
        "train": _only(recipe.train, Train.model_fields.keys() - {"steps"}),
        "optimizer": _only(recipe.optimizer, Optimizer.model_fields.keys() - _HOST_KEYS),
    }
    return _only(recipe, StepSpec.model_fields).model_copy(update=parts)


def _only(section: S, keys: Iterable[str]) -> S:
    part = section.model_copy()
    for key in vars(section).keys() - keys:
        del vars(part)[key]
    return part
