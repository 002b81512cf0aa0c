"""Which checkpoints stay."""

from collections.abc import Collection


def expired(whole: Collection[int], newest: int, keep: int, keep_every: int | None) -> list[int]:
    """Call only once `newest` is complete."""
    earlier = sorted(step for step in whole if step <= newest)
    return [step for step in earlier[:-keep] if not (keep_every and step % keep_every == 0)]
