"""Tell our checkpoints from whatever else a user keeps in a run's folder, and remove only the former.

Orbax's own clean-up takes any folder in a bucket that lacks `commit_success.txt` for an unfinished save.
"""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import orbax.checkpoint as ocp
from etils import epath

from trainer.spec.sources.files import is_url
from trainer.spec.storage.checkpoint_files import FROZEN_FOLDER, STEP_FOLDER, is_checkpoint_file

_COPIES_AT_ONCE = 16


def step_of(name: str) -> int:
    return int(name.partition(".")[0])


def list_step_folders(run_folder: epath.Path) -> tuple[list[int], list[str], list[str]]:
    """Return the finished steps, the unfinished folders' names, and the user's folders named like steps."""
    finished, unfinished, foreign = [], [], []
    for path in run_folder.iterdir() if run_folder.exists() else ():
        if not STEP_FOLDER.fullmatch(path.name):
            continue
        if not any(map(is_checkpoint_file, _files(path))) and first_foreign_file(path):
            foreign.append(path.name)
        elif is_finished(path):
            finished.append(int(path.name))
        else:
            unfinished.append(path.name)
    return sorted(finished), sorted(unfinished), sorted(foreign)


def is_finished(path: epath.Path) -> bool:
    return path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path)


def first_foreign_file(path: epath.Path) -> epath.Path | None:
    if os.path.islink(path) or (path.exists() and not path.is_dir()):
        return path
    return next((path / name for name in _files(path) if not is_checkpoint_file(name)), None)


def remove_checkpoint(path: epath.Path) -> None:
    """Remove the checkpoint's files, but no other file in its folder and nothing behind a symbolic link."""
    foreign = first_foreign_file(path)
    if foreign is None and path.exists():
        path.rmtree()
    elif foreign not in (None, path):
        for name in list(filter(is_checkpoint_file, _files(path))):
            (path / name).unlink()


def remove_frozen(run_folder: epath.Path) -> None:
    """Remove the run's frozen weights, whole or half written."""
    for path in list(run_folder.iterdir()) if run_folder.exists() else ():
        if FROZEN_FOLDER.fullmatch(path.name):
            remove_checkpoint(path)


def set_aside(path: epath.Path) -> epath.Path:
    """Move the checkpoint to `STEP.damaged`, and return that path. Other files in its folder stay."""
    names = (f"{path.name}.damaged{f'-{count}' if count > 1 else ''}" for count in itertools.count(1))
    aside = next(place for name in names if not (place := path.with_name(name)).exists())
    if first_foreign_file(path) in (None, path) and not is_url(str(path)):
        path.rename(aside)
        return aside

    def copy(name: str) -> None:
        if not is_url(str(path)):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).copy(aside / name)

    # A bucket has no folders to rename. Nothing is removed until all has been copied.
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(copy, filter(is_checkpoint_file, _files(path))))
    remove_checkpoint(path)
    return aside


def _files(folder: epath.Path) -> Iterator[str]:
    """Yield relative paths from the top down. Links count as files, and a bucket's folder markers do not."""
    for root, folders, files in folder.walk(on_error=_raise_unless_absent):
        # A bucket's paths come back without their scheme.
        inside = os.path.relpath(str(root).removeprefix("gs://"), str(folder).removeprefix("gs://"))
        links = (name for name in folders if os.path.islink(root / name))
        yield from (os.path.normpath(f"{inside}/{name}") for name in (*files, *links) if name)


def _raise_unless_absent(error: OSError) -> None:
    """`walk` ignores errors by default, so a folder that cannot be listed would look empty and be removed."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
