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

    def why_inapplicable(self, path: KeyPath) -> str | None:
        key = next((path[:size] for size in range(len(path) + 1) if path[:size] in self.unmet), None)
        return None if key is None else f"{dotted(key)} applies only if {self.unmet[key].when}"


_Runs = list[_Run] | None  # one for each stage, or None if the recipe has a mistake


def check_effect(trials: Sequence[RecipeDraft], hardware_names: Sequence[str] = ()) -> None:
    """Refuse a key that affects no stage of any trial. All trials have the same options, in one order."""
    runs_of = functools.cache(lambda number: _resolved(trials[number], hardware_names))

    def reasons_against(number: int, index: int, path: KeyPath) -> list[str] | None:
        """Return None if the key has an effect, and [] if it only repeats the value in force."""
        draft, overlay = trials[number], trials[number].overrides[index]
        if (runs := runs_of(number)) is None:
            return None  # The recipe is invalid, which the launch will report.
        if later := _replacing(overlay, draft.overrides[index + 1 :]):
            return [f"the later {later.label} replaces it"]
        if value_at(overlay.settings, path) is None:
            return []  # Clearing a key is always allowed.
        if path[-1] == "from":  # Resolving without this key would look up the recipe's own model.
            return _if_all_have_reasons([run.why_inapplicable(path) for run in runs])
        pruned = replace(overlay, settings=_without(overlay.settings, path))
        rest = [*draft.overrides[:index], pruned, *draft.overrides[index + 1 :]]
        return _reasons_for_no_difference(runs, _resolved(replace(draft, overrides=rest), hardware_names))

    for index, option in enumerate(trials[0].overrides):
        if not option.label.startswith("--"):
            continue
        paths = [[path for path, _ in leaves(draft.overrides[index].settings)] for draft in trials]
        for path in dict.fromkeys(itertools.chain(*paths)):
            reasons: list[str] = []
            for number in (number for number, trial_paths in enumerate(paths) if path in trial_paths):
                if (trial_reasons := reasons_against(number, index, path)) is None:
                    break
                reasons += trial_reasons
            else:
                if reasons:
                    raise _refusal(option, reasons[0], len(trials))
        pairs = list(_pairs_that_differ_only_at(trials, index)) if option.label.startswith("--grid") else []
        if pairs and all(_reasons_for_no_difference(*map(runs_of, pair)) is not None for pair in pairs):
            raise _refusal(option, "all its values give the same run", len(trials))


def _refusal(option: Overlay, reason: str, trials: int) -> RequestError:
    scope = " in any trial" if trials > 1 else ""
    return RequestError(
        f"{option.label} has no effect{scope}: {reason}.",
        hint="Remove it, or change what keeps it from applying.",
    )


def _pairs_that_differ_only_at(trials: Sequence[RecipeDraft], index: int) -> Iterator[tuple[int, int]]:
    firsts: dict[str, int] = {}
    for number, draft in enumerate(trials):
        others = [overlay.settings for at, overlay in enumerate(draft.overrides) if at != index]
        if (first := firsts.setdefault(repr([others, draft.seed_offset]), number)) != number:
            yield number, first


def _reasons_for_no_difference(runs: _Runs, others: _Runs) -> list[str] | None:
    """Return why each key that differs does not apply to `runs`, or None if one of them does apply."""
    if runs is None or others is None or len(runs) != len(others):
        return None
    return _if_all_have_reasons(
        [
            run.why_inapplicable(key)
            for run, other in zip(runs, others, strict=True)
            for key in run.values | other.values
            if run.values.get(key, _ABSENT) != other.values.get(key, _ABSENT)
        ]
    )


def _if_all_have_reasons(reasons: list[str | None]) -> list[str] | None:
    return list(filter(None, reasons)) if all(reasons) else None


def _resolved(draft: RecipeDraft, hardware_names: Sequence[str]) -> _Runs:
    try:
        return [
            _Run(
                dict(leaves(resolved.recipe.to_settings() | {"stage": resolved.stage}, into_lists=True)),
                dict(_unmet_conditions(resolved.recipe, resolved.recipe, ())),
            )
            for resolved in draft.resolve_stages(hardware_names)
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
            yield from ((key, rule) for rule in reversed(OnlyIf.of(field)) if not rule.holds(value, recipe))
            yield from _unmet_conditions(getattr(value, name), recipe, key)


def _replacing(overlay: Overlay, later_overlays: Sequence[Overlay]) -> Overlay | None:
    """Return a later overlay that replaces a section or list around every key that `overlay` sets.

    Setting the same key again does not count, because the key still has an effect through its last value.
    """

    def replaces(later: Overlay, path: KeyPath, value: Any) -> bool:
        around = (new for key, new in leaves(later.settings) if key == path[: len(key)] != path)
        return any(new not in (value, {}) for new in around)

    keys = list(leaves(overlay.settings))
    return next((later for later in later_overlays if all(replaces(later, *leaf) for leaf in keys)), None)


def _without(settings: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
    """Return the settings without this key, and without any section that its removal leaves empty."""
    inner = _without(settings[path[0]], path[1:]) if len(path) > 1 else None
    rest = {key: value for key, value in settings.items() if key != path[0]}
    return rest | {path[0]: inner} if inner else rest
