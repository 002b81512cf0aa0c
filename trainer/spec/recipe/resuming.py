"""Which changes to a recipe a checkpoint survives."""

from collections.abc import Iterator
from typing import Any

from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import FEWEST_DEFAULT_SEGMENTS, default_max_segments
from trainer.spec.recipe.schema import Recipe

# These decide the shapes and meaning of the saved arrays, or what a saved data position points at.
_FROZEN = (
    *("task", "tokenizer", "chat_template", "model", "lora", "data", "train.seed", "optimizer.name"),
    *("rl.reward_model", "rl.max_new_tokens"),
)
_FREE = (
    *("model.remat", "model.attention", "model.grouped_matmul", "model.family", "model.max_length"),
    *("model.balance_loss", "model.router_z_loss", "model.capacity_factor"),
    *("data.workers", "data.held_out.every", "data.held_out.batches"),
)


def with_former_max_segments(saved: Recipe, wanted: Recipe) -> Recipe:
    """For a run that began when the default did not grow with the row, and whose recipe leaves it unsaid."""
    data = wanted.data
    is_default = data.segment_limit == default_max_segments(data.sequence_length)
    if not is_default or saved.data.segment_limit != FEWEST_DEFAULT_SEGMENTS:
        return wanted
    return wanted.model_copy(
        update={"data": data.model_copy(update={"max_segments": FEWEST_DEFAULT_SEGMENTS})}
    )


def check_resumable(saved: Recipe, wanted: Recipe) -> None:
    changes = [
        f"{key} ({old} -> {new})"
        for key, old, new in _differences(saved.to_settings(), wanted.to_settings(), "")
        if _is_under(key, _FROZEN) and not _is_under(key, _FREE) and not _gets_past_a_fault(key, old)
    ]
    if changes:
        raise RequestError(
            f"A run cannot be resumed with these keys changed: {', '.join(changes)}.",
            hint="Leave them as they were, or launch a new run.",
        )


def _gets_past_a_fault(key: str, old: Any) -> bool:
    return key.endswith(".on_error") or (key.endswith(".quoting") and old is None)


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
