"""The input of a branch, which goes on from its parent's data position."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.checkpoints.checkpoint import Saved
from trainer.data.stream.branching import MixChange
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.positions import Positions
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import UserError, summary
from trainer.spec.faults import is_passing


def branch_input(
    pipeline: Pipeline, parent: Saved, lanes: Sequence[int], cluster: Cluster, note: Callable[[str], None]
) -> tuple[Pipeline, Positions]:
    data = parent.data
    change = MixChange(
        replace(pipeline, spec=parent.recipe.stream, catalog=data.catalog, shuffle_keys=data.shuffle_keys),
        pipeline,
    )
    change.check_held_out()
    if change.is_none:
        return replace(pipeline, shuffle_keys=data.shuffle_keys), data.lanes
    for line in change.notes():
        note(line)
    replayed, problem = None, None
    try:
        replayed = change.replay(lanes, data.lanes)
    except (UserError, OSError) as error:
        if is_passing(error):  # A restart will find the exact place.
            raise
        problem = summary(error)
    if problem := next(filter(None, cluster.gather(problem)), None):
        replayed = None
        note(
            "warning: The branch may repeat up to 128 of its parent's rows for each data stream "
            f"(data.lanes), because the parent's data cannot be read: {problem}"
        )
    return replace(pipeline, shuffle_keys=change.shuffle_keys), change.positions(lanes, data.lanes, replayed)
