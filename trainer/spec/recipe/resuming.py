"""Which changes to a recipe a checkpoint survives."""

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
_DETECTED_KEYS = (".quoting", ".delimiter")  # A reader that cannot tell these from a file asks for them.
_WARMUP_KEYS = {"warmup_steps", "max_warmup_steps"}
_FREE_IN_A_BRANCH = ("data.sources", "data.held_out", "data.epochs")


def with_former_max_segments(saved: Recipe, wanted: Recipe) -> Recipe:
    """For a run that began when the default did not grow with the row, and whose recipe leaves it unsaid."""
    data = wanted.data
    is_default = data.segment_limit == default_max_segments(data.sequence_length)
    if not is_default or saved.data.segment_limit != FEWEST_DEFAULT_SEGMENTS:
        return wanted
    return wanted.model_copy(
        update={"data": data.model_copy(update={"max_segments": FEWEST_DEFAULT_SEGMENTS})}
    )


def with_former_defaults(saved: Recipe, wanted: Recipe) -> Recipe:
    """For a run that began when the default warm-up ignored its length, and the default seed its origin."""
    optimizer, train = wanted.optimizer, wanted.train
    if optimizer.warmup_steps is None and optimizer.max_warmup_steps == saved.optimizer.warmup_steps:
        optimizer = optimizer.model_copy(update=saved.optimizer.model_dump(include=_WARMUP_KEYS))
    if str(wanted.model.origin).startswith(RUN_PREFIX) and saved.train.seed == 0:
        train = train.model_copy(update={"seed": 0})
    return wanted.model_copy(update={"optimizer": optimizer, "train": train})


def with_settled_models(saved: Recipe, wanted: Recipe) -> Recipe:
    settled, models = saved.models_by_key, wanted.models_by_key
    return wanted.with_models({key: models[key].settled_as(settled[key]) for key in models if key in settled})


def check_resumable(saved: Recipe, wanted: Recipe) -> None:
    if changes := _forbidden_changes(saved, wanted, _FREE):
        branching = " `podctl branch` goes on with other data, under a new name."
        can_branch = not _forbidden_changes(saved, wanted, (*_FREE, *_FREE_IN_A_BRANCH))
        raise RequestError(
            f"A run cannot be resumed with these keys changed: {', '.join(changes)}.",
            hint=f"Leave them as they were, or launch a new run.{branching if can_branch else ''}",
        )


def check_same_input(saved: Recipe, wanted: Recipe) -> None:
    """For the state of `open_dataset`, whose program has a model and an optimizer of its own."""
    if changes := _forbidden_changes(saved, wanted, (*_FREE, "model", "lora", "optimizer", *_FROZEN_MODELS)):
        raise RequestError(
            f"The input cannot be restored with these keys changed: {', '.join(changes)}.",
            hint="Leave them as they were, or start the input afresh.",
        )


def check_branchable(parent: Recipe, wanted: Recipe, step: int) -> None:
    if changes := _forbidden_changes(parent, wanted, (*_FREE, *_FREE_IN_A_BRANCH)):
        raise RequestError(
            f"A branch cannot change these keys: {', '.join(changes)}.",
            hint="Leave them as they were, or launch a new run from the weights alone, with model.from.",
        )
    old, new = ((each.data.held_out and each.data.held_out.fraction) or 0 for each in (parent, wanted))
    read = {source.label for source in parent.data.sources if source.weight != 0}
    if new > old and any(source.label in read for source in wanted.data.sources):
        raise RequestError(
            f"data.held_out.fraction is {new:g} and the parent's was {old:g}, so the branch would hold out "
            "text that the parent has trained on.",
            hint="Keep the parent's fraction, or give data.held_out.sources that it has not read.",
        )
    if wanted.train.steps <= step:
        raise RequestError(
            f"A branch from step {step} has nothing to train, since train.steps is {wanted.train.steps}.",
            hint=f"Name an earlier step, or add --set train.steps={step + max(step // 10, 1)}",
        )


def changes_schedule(saved: Recipe, wanted: Recipe) -> bool:
    """Whether a resume or a branch changes the schedule's own keys, or any that decide the run's length."""
    keys = ("train.steps", "train.batch_size", *(f"optimizer.{key}" for key in SCHEDULE_KEYS))
    changed = (key for key, _, _ in _differences(saved.to_settings(), wanted.to_settings(), ""))
    return any(key in keys for key in changed) or bool(_forbidden_changes(saved, wanted, _FREE))


def who_may_change(key: str) -> Literal["resume", "branch"] | None:
    """Tell the recipe reference how a run can change this key. A branch may change all that a resume may."""
    if not _is_fixed(key, None, _FREE):
        return "resume"
    return None if _is_fixed(key, None, (*_FREE, *_FREE_IN_A_BRANCH)) else "branch"


def _forbidden_changes(saved: Recipe, wanted: Recipe, free: tuple[str, ...]) -> list[str]:
    return [
        f"{key} ({old} -> {new})"
        for key, old, new in _differences(saved.to_settings(), wanted.to_settings(), "")
        if _is_fixed(key, old, free)
    ]


def _is_fixed(key: str, old: Any, free: tuple[str, ...]) -> bool:
    return _is_under(key, _FIXED) and not _is_under(key, free) and not _leaves_the_batches(key, old)


def _leaves_the_batches(key: str, old: Any) -> bool:
    """A source's name, and what gets a run past a fault in its data."""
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
