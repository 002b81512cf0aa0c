"""What `podctl eval` found for a run's checkpoints. It is kept in the run's record, and in its folder."""

from typing import Any

from podctl.runs.records.record import Run
from podctl.runs.records.scores import scores_in
from podctl.runs.records.snapshot import Snapshot
from podctl.stored import Stored


class KeptScores(Stored):
    FIX = "Delete it, and run `podctl eval` again."

    step: int
    found: dict[str, Any]  # as `eval --json` prints it

    def is_valid(self) -> bool:
        try:
            return bool(list(scores_in(self.found)))
        except AttributeError:  # `decode` catches the other kinds.
            return False


def with_kept_scores(snapshot: Snapshot, run: Run) -> Snapshot:
    """The latest steps come first. Of the same thing measured twice, the later result stands."""
    paths = sorted(run.folder.glob("scores/*.json"), key=lambda path: path.stem.partition("-")[2])
    kept = filter(None, map(KeptScores.load_or_warn, paths))
    every = [
        *snapshot.scores,
        *(score for each in kept for score in scores_in(each.found | {"step": each.step})),
    ]
    distinct = {score.model_dump_json(exclude={"value", "stderr"}): score for score in every}
    return snapshot.model_copy(
        update={"scores": tuple(sorted(distinct.values(), key=lambda score: -(score.step or 0)))}
    )
