"""The mark that an attempt's copies are complete. It notes their sizes, by which damage shows."""

import contextlib
import json
from pathlib import Path

from podctl.notices import notify

ARCHIVED = "archived"


def is_archived(folder: Path) -> bool:
    try:
        content = (folder / ARCHIVED).read_bytes()
    except FileNotFoundError:
        return False
    with contextlib.suppress(ValueError, AttributeError):  # An earlier release left it empty.
        for name, size in json.loads(content).items():
            path = folder / name
            if name.startswith("worker-") and not (path.is_file() and path.stat().st_size == size):
                notify(
                    f"{path} is damaged: it had {size} bytes. Remove it and {folder / ARCHIVED}, "
                    "and it is copied again if the pod or the run's folder still has it."
                )
    return True
