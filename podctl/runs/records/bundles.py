"""The user's files as each attempt was launched with them, kept in the run's record on this machine.

The run's folder has the same bundle, but this machine may not reach that, and a pod may be lost before it
has uploaded anything.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from podctl.home import home
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from trainer.spec.errors import WorkError
from trainer.spec.storage import archives, record_folder

if TYPE_CHECKING:
    from podctl.remote.transfer.bundle import Bundle

BUNDLES = "bundles"


def keep_bundle(run: Run, bundle: "Bundle") -> None:
    """Runs with equal bundles, such as the trials of a sweep, share one file on the disk."""
    from podctl.deploy.launched_files import USER_FILES  # `status` must not import the recipe's schema.

    path = _path_of(run, bundle.name)
    path.parent.mkdir(exist_ok=True)
    for twin in home().glob(f"runs/*/{BUNDLES}/{path.name}"):
        with contextlib.suppress(OSError):
            os.link(twin, path)
            break
    if path.exists():
        return
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as draft:
        archives.pack(bundle.files_below(USER_FILES), draft, compress=False)
        draft.flush()
        bundle.check_unchanged()
        os.link(draft.name, path)


def unpack_bundle(
    run: Run, name: str, into: Path, folder: RunFolder | None, *, with_links: bool = False
) -> bool:
    """Unpack this machine's copy, or else the one in the run's folder. Return whether either exists."""
    problem, local = None, _path_of(run, name)
    for place, read in (
        (local, lambda: local.read_bytes() if local.is_file() else None),
        (folder and folder.place, lambda: folder and folder.store.read(record_folder.bundle_name(name))),
    ):
        if content := read():
            try:
                archives.unpack(io.BytesIO(content), into, with_links=with_links)
                return True
            except Exception as error:  # Each codec has errors of its own.
                problem = WorkError(f"Cannot unpack the bundle of {run.key} in {place}: {error}.")
    if problem:
        raise problem
    return False


def _path_of(run: Run, name: str) -> Path:
    return run.folder / BUNDLES / f"{name}.zip"
