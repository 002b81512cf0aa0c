"""Decide which checkpoints are kept."""

from collections.abc import Collection, Mapping

# This maps each `keep_every` that the run has had, as a string, to the last step at which it applied.
Milestones = Mapping[str, int]


def with_milestones(milestones: Milestones, keep_every: int | None, step: int) -> Milestones:
    """Record that every multiple of `keep_every` up to `step` is kept permanently.

    >>> with_milestones({"10": 40}, 25, 50)
    {'10': 40, '25': 50}
    """
    if not keep_every:
        return milestones
    return {**milestones, str(keep_every): max(step, milestones.get(str(keep_every), 0))}


def expired(finished: Collection[int], newest: int, keep: int, milestones: Milestones) -> list[int]:
    """List the steps that may be removed. Call this only once `newest` is complete."""

    def is_milestone(step: int) -> bool:
        return any(step <= last and step % int(every) == 0 for every, last in milestones.items())

    earlier = sorted(step for step in finished if step <= newest)
    return [step for step in earlier[:-keep] if not is_milestone(step)]
