"""Which changes to a recipe a checkpoint survives."""

from collections.abc import Iterator
from typing import Any

from trainer.spec.errors import RequestError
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


def check_resumable(saved: Recipe, wanted: Recipe) -> None:
    changes = [
        f"{key} ({old} -> {new})"
        for key, old, new in _differences(saved.to_settings(), wanted.to_settings(), "")
        if _is_under(key, _FROZEN) and not _is_under(key, _FREE) and not key.endswith(".on_error")
    ]
    if changes:
        raise RequestError(
            f"A run cannot be resumed with these keys changed: {', '.join(changes)}.",
            hint="Leave them as they were, or launch a new run.",
        )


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
