"""What `podctl eval` found for a run's checkpoints, which is kept in the run's record and in its folder."""

import re
import time
from typing import Any

from podctl.home import write_private
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.snapshot import Snapshot, scores_in
from podctl.stored import Stored
from trainer.spec.storage.record_folder import SCORES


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
    return snapshot.with_changes(
        scores=tuple(sorted(distinct.values(), key=lambda score: -(score.step or 0)))
    )


def keep_scores(run: Run, step: int, found: dict[str, Any]) -> None:
    kept, name = KeptScores(step=step, found=found), f"{step}-{time.time_ns()}.json"
    kept.save(run.folder / "scores" / name)
    if folder := RunFolder.of(run):
        folder.store.write(f"{SCORES}/{name}", kept.encode())


def fetch_scores(run: Run, folder: RunFolder) -> None:
    """Those that other machines have kept."""
    for name in folder.store.sizes(SCORES):
        path = run.folder / "scores" / name.rpartition("/")[2]
        if re.fullmatch(r"\d+-\d+\.json", path.name) and not path.exists():
            write_private(path, folder.store.read(name) or b"")
