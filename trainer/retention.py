"""Which checkpoints stay."""

from collections.abc import Collection


def expired(
    whole: Collection[int], damaged: Collection[int], newest: int, keep: int, keep_every: int | None
) -> list[int]:
    """Call only once `newest` is complete. A damaged one stays until training has passed it again."""
    good = sorted(step for step in whole if step <= newest and step not in damaged)
    old = [step for step in good[:-keep] if not (keep_every and step % keep_every == 0)]
    return sorted([*old, *(step for step in damaged if step < newest)])
