"""Store the results of `podctl eval` for a run's checkpoints, in the run's record and in its folder."""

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
    """Add the stored scores, latest step first. If one thing was measured twice, the later result wins."""
    paths = sorted(run.folder.glob("scores/*.json"), key=lambda path: path.stem.partition("-")[2])
    scores = list(snapshot.scores)
    for kept in filter(None, map(KeptScores.load_or_warn, paths)):
        scores += scores_in(kept.found | {"step": kept.step})
    distinct = {score.model_dump_json(exclude={"value", "stderr"}): score for score in scores}
    latest_first = sorted(distinct.values(), key=lambda score: -(score.step or 0))
    return snapshot.with_changes(scores=tuple(latest_first))


def keep_scores(run: Run, step: int, report: dict[str, Any]) -> None:
    kept, name = KeptScores(step=step, found=report), f"{step}-{time.time_ns()}.json"
    kept.save(run.folder / "scores" / name)
    if folder := RunFolder.of(run):
        folder.store.write(f"{SCORES}/{name}", kept.encode())


def fetch_scores(run: Run, folder: RunFolder) -> None:
    for name in folder.store.sizes(SCORES):
        path = run.folder / "scores" / name.rpartition("/")[2]
        if re.fullmatch(r"\d+-\d+\.json", path.name) and not path.exists():
            write_private(path, folder.store.read(name) or b"")
