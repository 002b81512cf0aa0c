"""Keep what `podctl eval` found with its run."""

import re
import time
from typing import Any

from podctl.home import write_private
from podctl.runs.records.kept_scores import KeptScores
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from trainer.spec.storage.record_folder import SCORES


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
