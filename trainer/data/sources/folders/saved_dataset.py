"""Detect folders that `datasets` saves or caches, or that TFDS prepares.

`load_from_disk` would open every shard, and download it from a bucket. So this reads the same file lists.
"""

import re

from trainer.data.sources.folders.selection import NOT_DATA, Selection, damaged
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import DATASET_INFO, LINE_FORMATS, SAVED_DICT, SAVED_STATE, find_format

_CACHE = re.compile(r"/cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$")


def classify_files(selection: Selection) -> None:
    with_info = selection.folders_with(DATASET_INFO)
    saved = [
        folder
        for folder in selection.folders_with(SAVED_STATE)
        if folder in with_info or any(find_format(path) == "arrow" for path in selection.below(folder))
    ]
    for folder in saved:
        _classify_saved(selection, folder)
    for folder in selection.folders_with(SAVED_DICT):
        _classify_saved_splits(selection, folder)
    for folder in with_info:
        if folder not in saved:
            _classify_built(selection, folder)


def _classify_saved(selection: Selection, folder: str) -> None:
    state = selection.read_json(path := f"{folder}/{SAVED_STATE}")
    try:
        shards = {f"{folder}/{entry['filename']}" for entry in state["_data_files"]}
    except (KeyError, TypeError):
        raise damaged(path) from None
    if state.get("_indices_data_files"):
        raise RequestError(
            f"{folder} was saved by an early `datasets`, with its choice of rows in a file apart.",
            hint="Load it and save it again.",
        )
    for shard in sorted(shards - selection.matches.keys()):
        if selection.would_match(shard):
            raise RequestError(
                f"{shard} is missing, though {SAVED_STATE} lists it.", hint="Save or copy the data set again."
            )
    _leave_out_the_rest(selection, folder, shards)


def _classify_saved_splits(selection: Selection, folder: str) -> None:
    names = selection.read_json(path := f"{folder}/{SAVED_DICT}").get("splits")
    if not isinstance(names, list):
        raise damaged(path)
    files = {str(name): selection.below(f"{folder}/{name}") for name in names}
    wanted = selection.source.split
    if files.get(wanted) == [] and selection.is_folder:
        raise RequestError(
            f"{folder}/{wanted} is missing, though {SAVED_DICT} lists it.",
            hint="Save or copy the data set again.",
        )
    selection.set_splits({name: paths for name, paths in files.items() if paths})
    rest = [path for path in selection.below(folder) if path not in selection.splits]
    selection.leave_out(rest, NOT_DATA)


def _classify_built(selection: Selection, folder: str) -> None:
    """A builder's folder holds all splits side by side, as in `imdb-train.arrow`."""
    shards = [path for path in selection.below(folder) if find_format(path) not in (None, *LINE_FORMATS)]
    described = selection.read_json(f"{folder}/{DATASET_INFO}").get("splits") if shards else None
    if not isinstance(described, dict | list):
        return
    names = [str(split.get("name") if isinstance(split, dict) else split) for split in described]
    endings = {name: re.compile(rf"-{re.escape(name)}(-\d+)*(-of-\d+)?\.[^/]+$") for name in names}
    files = {name: paths for name, ending in endings.items() if (paths := [*filter(ending.search, shards)])}
    if files:
        selection.set_splits(files)
        _leave_out_the_rest(selection, folder, {path for paths in files.values() for path in paths})


def _leave_out_the_rest(selection: Selection, folder: str, shards: set[str]) -> None:
    rest = [path for path in selection.directly_in(folder) if path not in shards]
    selection.leave_out(filter(_CACHE.search, rest), "a cache of `datasets`")
    selection.leave_out((path for path in rest if path.endswith(".arrow")), "not among the saved shards")
    selection.leave_out(rest, NOT_DATA)
