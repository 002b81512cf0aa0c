"""Refuse a key of `--set` or `--grid` that has no effect on any run.

Each run is resolved with the key and without it. If the two differ only in keys whose `OnlyIf` does not hold,
the key has no effect on that run. If they do not differ at all, it repeats the value in force, which is fine.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainer.spec.errors import RequestError, UserError
from trainer.spec.recipe.loader import RecipeDraft
from trainer.spec.recipe.overlays import Overlay, leaves, value_at
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import OnlyIf, Section
from trainer.spec.recipe.yaml_file import KeyPath

_ABSENT = object()


class _Run(NamedTuple):
    values: dict[KeyPath, Any]
    unmet: dict[KeyPath, OnlyIf]

    def why_not(self, path: KeyPath) -> str | None:
        """Why the key does not apply, or None if it does."""
        key = next((path[:size] for size in range(len(path) + 1) if path[:size] in self.unmet), None)
        return None if key is None else f"{dotted(key)} applies only if {self.unmet[key].when}"


_Runs = list[_Run] | None  # one for each stage, or None if the recipe has a mistake


def check_effect(trials: Sequence[RecipeDraft], hardware_names: Sequence[str] = ()) -> None:
    """The drafts have the same options in the same order. A key must matter in one of them, at any stage."""
    runs_of = functools.cache(lambda number: _resolved(trials[number], hardware_names))

    def reasons_against(number: int, index: int, path: KeyPath) -> list[str] | None:
        """None if the key has an effect, and no reason if it repeats the value in force."""
        draft, layer = trials[number], trials[number].overrides[index]
        if (runs := runs_of(number)) is None:
            return None  # The launch names that mistake.
        if later := _replacing(layer, draft.overrides[index + 1 :]):
            return [f"the later {later.label} replaces it"]
        if value_at(layer.settings, path) is None:
            return []  # To clear a key is never a mistake.
        if path[-1] == "from":  # Without it, the recipe's own model would have to be looked up.
            return _all_given([run.why_not(path) for run in runs])
        rest = [*draft.overrides[:index], _without(layer, path), *draft.overrides[index + 1 :]]
        return _reasons_for_no_difference(runs, _resolved(replace(draft, overrides=rest), hardware_names))

    for index, option in enumerate(trials[0].overrides):
        if not option.label.startswith("--"):
            continue
        paths = [[path for path, _ in leaves(draft.overrides[index].settings)] for draft in trials]
        for path in dict.fromkeys(itertools.chain(*paths)):
            reasons: list[str] = []
            for number in (number for number, own in enumerate(paths) if path in own):
                if (found := reasons_against(number, index, path)) is None:
                    break
                reasons += found
            else:
                if reasons:
                    raise _refusal(option, reasons[0], len(trials))
        pairs = list(_neighbours(trials, index)) if option.label.startswith("--grid") else []
        if pairs and all(_reasons_for_no_difference(*map(runs_of, pair)) is not None for pair in pairs):
            raise _refusal(option, "all its values give the same run", len(trials))


def _refusal(option: Overlay, reason: str, trials: int) -> RequestError:
    return RequestError(
        f"{option.label} has no effect{' in any trial' * (trials > 1)}: {reason}.",
        hint="Remove it, or change what keeps it from applying.",
    )


def _neighbours(trials: Sequence[RecipeDraft], index: int) -> Iterator[tuple[int, int]]:
    """Pairs of trials that differ only in the option at `index`."""
    firsts: dict[str, int] = {}
    for number, draft in enumerate(trials):
        others = [layer.settings for at, layer in enumerate(draft.overrides) if at != index]
        if (first := firsts.setdefault(repr([others, draft.seed_offset]), number)) != number:
            yield number, first


def _reasons_for_no_difference(runs: _Runs, others: _Runs) -> list[str] | None:
    """For each key in which they differ, why it does not apply to `runs`. None if any does apply."""
    if runs is None or others is None or len(runs) != len(others):
        return None
    return _all_given(
        [
            run.why_not(key)
            for run, other in zip(runs, others, strict=True)
            for key in run.values | other.values
            if run.values.get(key, _ABSENT) != other.values.get(key, _ABSENT)
        ]
    )


def _all_given(reasons: list[str | None]) -> list[str] | None:
    return list(filter(None, reasons)) if all(reasons) else None


def _resolved(draft: RecipeDraft, hardware_names: Sequence[str]) -> _Runs:
    try:
        return [
            _Run(
                dict(leaves(each.recipe.to_settings() | {"stage": each.stage}, into_lists=True)),
                dict(_unmet_conditions(each.recipe, each.recipe, ())),
            )
            for each in draft.resolve_stages(hardware_names)
        ]
    except UserError:
        return None


def _unmet_conditions(value: Any, recipe: Recipe, path: KeyPath) -> Iterator[tuple[KeyPath, OnlyIf]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unmet_conditions(item, recipe, (*path, index))
    elif isinstance(value, Section):
        for name, field in type(value).model_fields.items():
            key = (*path, field.alias or name)
            yield from ((key, each) for each in reversed(OnlyIf.of(field)) if not each.holds(value, recipe))
            yield from _unmet_conditions(getattr(value, name), recipe, key)


def _replacing(layer: Overlay, later_layers: Sequence[Overlay]) -> Overlay | None:
    """The later option that replaces a section or list around all that this one sets.

    A key that is simply given again still has an effect, through its last value.
    """

    def replaces(later: Overlay, path: KeyPath, value: Any) -> bool:
        theirs = (each for key, each in leaves(later.settings) if key == path[: len(key)] != path)
        return any(each not in (value, {}) for each in theirs)

    own = list(leaves(layer.settings))
    replacing = (later for later in later_layers if all(replaces(later, *leaf) for leaf in own))
    return next(replacing, None)


def _without(layer: Overlay, path: KeyPath) -> Overlay:
    def pruned(settings: dict[Any, Any], keys: KeyPath) -> dict[Any, Any]:
        inner = pruned(settings[keys[0]], keys[1:]) if keys[1:] else None
        rest = {key: value for key, value in settings.items() if key != keys[0]}
        return rest | {keys[0]: inner} if inner else rest

    return replace(layer, settings=pruned(layer.settings, path))
