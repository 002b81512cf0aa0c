"""The rules for which recipe keys a resume or a branch may change."""

from collections.abc import Iterator
from typing import Any, Literal

from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import FEWEST_DEFAULT_SEGMENTS, default_max_segments
from trainer.spec.recipe.model import Changes, Model
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.step import SCHEDULE_KEYS
from trainer.spec.tasks import frozen_model_keys

_FROZEN_MODELS = [".".join(key) for key in frozen_model_keys()]
# These decide the shapes and meaning of the saved arrays, or what a saved data position points at.
_FIXED = (
    *("task", "tokenizer", "chat_template", "model", "lora", "data", "train.seed", "optimizer.name"),
    *("optimizer.factory", "rl.max_new_tokens", "chat_template_kwargs", *_FROZEN_MODELS),
)
_FREE = (
    *(f"model.{key}" for key in Model.keys_that_change(Changes.RUN)),
    *("data.workers", "data.held_out.every", "data.held_out.batches", "data.held_out.tokens"),
)
_DETECTED_KEYS = (".quoting", ".delimiter")  # If detection fails, the run asks the user to set these.
_WARMUP_KEYS = {"warmup_steps", "max_warmup_steps"}
_STRATEGY_KEYS = (
    *("mesh", "model.remat", "train.accumulation", "model.attention", "model.capacity_factor"),
    *("train.batch_size", "train.precision", "train.loss", "rl.group_size"),
)
_NEW_DEFAULTS = (("model.remat", "full", "auto"), ("train.accumulation", 1, None))
_FREE_IN_A_BRANCH = ("data.sources", "data.held_out", "data.epochs")


def with_former_max_segments(saved: Recipe, recipe: Recipe) -> Recipe:
    """Keep the old default `max_segments`, for a run saved before that default grew with the row length."""
    data = recipe.data
    is_default = data.segment_limit == default_max_segments(data.sequence_length)
    if not is_default or saved.data.segment_limit != FEWEST_DEFAULT_SEGMENTS:
        return recipe
    data = data.model_copy(update={"max_segments": FEWEST_DEFAULT_SEGMENTS})
    return recipe.model_copy(update={"data": data})


def with_former_defaults(saved: Recipe, recipe: Recipe) -> Recipe:
    """Keep an old run's default warm-up and seed, which did not yet depend on its length and origin."""
    optimizer, train = recipe.optimizer, recipe.train
    if optimizer.warmup_steps is None and optimizer.max_warmup_steps == saved.optimizer.warmup_steps:
        optimizer = optimizer.model_copy(update=saved.optimizer.model_dump(include=_WARMUP_KEYS))
    if str(recipe.model.origin).startswith(RUN_PREFIX) and saved.train.seed == 0:
        train = train.model_copy(update={"seed": 0})
    return recipe.model_copy(update={"optimizer": optimizer, "train": train})


def with_settled_models(saved: Recipe, recipe: Recipe) -> Recipe:
    settled, models = saved.models_by_key, recipe.models_by_key
    return recipe.with_models({key: models[key].settled_as(settled[key]) for key in models if key in settled})


def check_resumable(saved: Recipe, recipe: Recipe) -> None:
    if changes := _forbidden_changes(saved, recipe, _FREE):
        branching = " `podctl branch` goes on with other data, under a new name."
        can_branch = not _forbidden_changes(saved, recipe, (*_FREE, *_FREE_IN_A_BRANCH))
        raise RequestError(
            f"A run cannot be resumed with these keys changed: {', '.join(changes)}.",
            hint=f"Leave them as they were, or launch a new run.{branching if can_branch else ''}",
        )


def check_same_input(saved: Recipe, recipe: Recipe) -> None:
    """Check a recipe for `open_dataset`. Its program has its own model and optimizer, so those may change."""
    if changes := _forbidden_changes(saved, recipe, (*_FREE, "model", "lora", "optimizer", *_FROZEN_MODELS)):
        raise RequestError(
            f"The input cannot be restored with these keys changed: {', '.join(changes)}.",
            hint="Leave them as they were, or start the input afresh.",
        )


def check_branchable(parent: Recipe, recipe: Recipe, step: int) -> None:
    if changes := _forbidden_changes(parent, recipe, (*_FREE, *_FREE_IN_A_BRANCH)):
        raise RequestError(
            f"A branch cannot change these keys: {', '.join(changes)}.",
            hint="Leave them as they were, or launch a new run from the weights alone, with model.from.",
        )
    old, new = ((run.data.held_out.fraction or 0) if run.data.held_out else 0 for run in (parent, recipe))
    read = {source.label for source in parent.data.sources if source.weight != 0}
    if new > old and any(source.label in read for source in recipe.data.sources):
        raise RequestError(
            f"data.held_out.fraction is {new:g} and the parent's was {old:g}, so the branch would hold out "
            "text that the parent has trained on.",
            hint="Keep the parent's fraction, or give data.held_out.sources that it has not read.",
        )
    if recipe.train.steps <= step:
        raise RequestError(
            f"A branch from step {step} has nothing to train, since train.steps is {recipe.train.steps}.",
            hint=f"Name an earlier step, or add --set train.steps={step + max(step // 10, 1)}",
        )


def changes_schedule(saved: Recipe, recipe: Recipe) -> bool:
    """Return whether a resume or a branch changes the schedule's keys, or any that set the run's length."""
    keys = ("train.steps", "train.batch_size", *(f"optimizer.{key}" for key in SCHEDULE_KEYS))
    changed = (key for key, _, _ in _differences(saved.to_settings(), recipe.to_settings(), ""))
    return any(key in keys for key in changed) or bool(_forbidden_changes(saved, recipe, _FREE))


def keeps_strategy(saved: Recipe, recipe: Recipe, *, had_former_defaults: bool) -> bool:
    """Return whether a resume or a branch leaves alone all that its mesh, remat and accumulation suit.

    With `had_former_defaults`, the same recipe file may have meant `full` and 1 where it now means `auto`.
    """
    changes = _differences(saved.to_settings(), recipe.to_settings(), "")
    excused = _NEW_DEFAULTS if had_former_defaults else ()
    return all(change in excused for change in changes if _is_under(change[0], _STRATEGY_KEYS))


def who_may_change(key: str) -> Literal["resume", "branch"] | None:
    """Tell the recipe reference how a run can change this key. A branch may change all that a resume may."""
    if not _is_fixed(key, None, _FREE):
        return "resume"
    return None if _is_fixed(key, None, (*_FREE, *_FREE_IN_A_BRANCH)) else "branch"


def _forbidden_changes(saved: Recipe, recipe: Recipe, free: tuple[str, ...]) -> list[str]:
    return [
        f"{key} ({old} -> {new})"
        for key, old, new in _differences(saved.to_settings(), recipe.to_settings(), "")
        if _is_fixed(key, old, free)
    ]


def _is_fixed(key: str, old: Any, free: tuple[str, ...]) -> bool:
    return _is_under(key, _FIXED) and not _is_under(key, free) and not _keeps_batches(key, old)


def _keeps_batches(key: str, old: Any) -> bool:
    """Return whether the key is a source's name, or one that only gets a run past an error in its data."""
    is_name = key.startswith("data.") and key.endswith(".name")
    return is_name or key.endswith(".on_error") or (key.endswith(_DETECTED_KEYS) and old is None)


def _is_under(key: str, parents: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield key, f"{len(old)} items", len(new)
            return
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for inner in old:
            yield from _differences(old[inner], new[inner], f"{key}.{inner}".lstrip("."))
    elif old != new:
        yield key, old, new
