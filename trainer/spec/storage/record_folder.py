"""The names in a run's folder, beside its checkpoints, that workers write and control nodes read."""

import re

RECORD = "record"
RUN = f"{RECORD}/run.json"
LEASE = f"{RECORD}/lease.json"
CLAIM = f"{RECORD}/claim.json"
STOP = f"{RECORD}/stop"
SAVED_STEPS = f"{RECORD}/steps"
SCORES = f"{RECORD}/scores"
EXPORTED = f"{RECORD}/export.json"
TENSORBOARD = "tensorboard"
EXPORT = "export"
# This matches all that a run writes under RECORD and TENSORBOARD, except the claim. The rest is the user's.
PODCTL_FILE = re.compile(
    rf"""
    {RECORD} / (
        (run|lease|export)\.json (\.lock)? | stop | steps/\d+\.jsonl
        | bundles/[0-9a-f]+\.zip | scores/\d+-\d+\.json
        | attempt-\d+ / (final\.json | blueprint\.json | worker-\d+\.(state\.json | (log|events\.jsonl)\.\d+))
    )
    | {TENSORBOARD} / events\.out\.tfevents\.\d{{4}}\.\d{{6}}
    """,
    re.VERBOSE,
)

# An object in a bucket cannot grow, so a growing file is kept in blocks, and only the last is written again.
BLOCK_BYTES = 1 << 18
SECONDS_BETWEEN_UPLOADS = 10


def attempt_name(number: int) -> str:
    return f"{RECORD}/attempt-{number}"


def worker_name(attempt: int, worker: int, file: str) -> str:
    """A block's name adds `.OFFSET` to this."""
    return f"{attempt_name(attempt)}/worker-{worker}.{file}"


def bundle_name(digest: str) -> str:
    return f"{RECORD}/bundles/{digest}.zip"


def saved_steps_name(step: int) -> str:
    return f"{SAVED_STEPS}/{step}.jsonl"


def rescued_files(worker: int) -> str:
    """Name the folder for files that existed only on this worker. They are the user's, and never removed."""
    return f"files/worker-{worker}"


def rescue_places(storage: str, run: str, run_id: str) -> list[str]:
    """Return where to copy a run that has no folder. The second is for when another run has its name."""
    return [f"{storage}/{run}", f"{storage}/{run}-{run_id}/{run}"]
