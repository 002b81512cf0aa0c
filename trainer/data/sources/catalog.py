"""List the files of each source. One process does that once, and every checkpoint stores the list."""

import posixpath
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainer.data.sources.data_file import DataFile
from trainer.data.sources.folders import select
from trainer.data.sources.folders.selection import Selection
from trainer.data.sources.folders.splits import NoSuchSplit
from trainer.data.sources.storage import PYTHON_DOCS, Storage
from trainer.data.sources.tfds import list_tfds_files
from trainer.spec.errors import RequestError, UserError
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.user_code import code_files, split_function
from trainer.spec.sources.files import LINE_FORMATS, PLAIN_TEMPLATE, format_of, without_side_files
from trainer.spec.text import read_text

# A catalog maps a source's key, such as "data.sources.0", to its files, as values that JSON can store.
Catalog = dict[str, list[dict[str, Any]]]

_FORMATS_OF_KEYS = {"encoding": ("csv", *LINE_FORMATS), "delimiter": ("csv",), "quoting": ("csv",)}
_LFS_POINTER, _LFS_POINTER_SIZES = b"version https://git-lfs.github.com/spec/", range(125, 140)
_POINTERS_LOOKED_FOR = 16


def build_catalog(
    spec: StreamSpec, storage: Storage, saved: Catalog | None = None, note: Callable[[str], object] = str
) -> Catalog:
    """List every source. A Hub source in `saved` stays at its commit, and any other must be unchanged."""
    catalog: Catalog = {}
    saved = saved or {}
    for path, source in spec.data.sources_by_key.items():
        key = dotted(path)
        if key not in saved:
            files, notes = list_files(source, storage, is_held_out="held_out" in path)
            catalog[key] = list(map(asdict, files))
            for text in notes:
                note(f"{key}: {text}")
        elif not source.hf:
            catalog[key] = list_again(source, storage, saved[key])
        if source.transform:
            catalog[f"{key}.transform"] = list(map(asdict, list_code(source.transform, storage)))
    if spec.chat_template and spec.chat_template != PLAIN_TEMPLATE:
        read_text(Path(storage.locate(spec.chat_template)))  # This raises a clear error if it is missing.
        catalog["chat_template"] = [asdict(storage.describe(spec.chat_template))]
    for key, listed in catalog.items():
        if key in saved and (change := first_change(saved[key], listed)):
            raise RequestError(
                f"{key} changed since the checkpoint: {change}.",
                hint="Put it back as it was (for a builtin, use the same Python), or launch a new run.",
            )
    return catalog | saved


def first_change(saved: list[dict[str, Any]], listed: list[dict[str, Any]]) -> str | None:
    before, now = ({file["path"]: DataFile(**file) for file in files} for files in (saved, listed))
    for path in sorted(before | now):
        old, new = before.get(path), now.get(path)
        if not (old and new and old.is_unchanged(new)):
            return f"{path} was {'edited' if old and new else 'removed' if old else 'added'}"
    return None


def list_files(
    source: Source, storage: Storage, outside: str | None = None, *, is_held_out: bool = False
) -> tuple[list[DataFile], list[str]]:
    """Return the source's files, and notes on those left out. Files under `outside` are ignored."""
    files, notes = _matches(source, storage, outside), list[str]()
    if source.files and files:
        files, notes = _selected(source, files, storage, is_held_out)
    else:
        files = _without_side_files(files)
    if not files:
        raise RequestError(
            f"No data file matches {source.label}.",
            hint=" ".join(["Check the path in the recipe.", *(f"It {note}" for note in notes[:1])]),
        )
    formats = {format_of(file.path) for file in files}
    for key, owners in _FORMATS_OF_KEYS.items():
        if getattr(source, key) and formats.isdisjoint(owners):
            raise RequestError(
                f"{source.label} has no file that `{key}` applies to.",
                hint="Remove the key. A table of text must be named .csv or .tsv.",
            )
    if source.encoding not in (None, "utf-8"):
        files = [replace(file, seekable=False) for file in files]
    return files, notes


def list_again(
    source: Source, storage: Storage, saved: list[dict[str, Any]], outside: str | None = None
) -> list[dict[str, Any]]:
    """Describe the `saved` files as they are now, even any that a new run would skip, and any new data."""
    known, matches = {file["path"] for file in saved}, _matches(source, storage, outside)
    files = [file for file in _without_side_files(matches) if file.path not in known]
    if files and source.files:
        try:
            files = [file for file in _selected(source, matches, storage)[0] if file.path not in known]
        except NoSuchSplit:  # The run began under other rules for the names of splits.
            files = []
    return [asdict(file) for file in [*files, *(file for file in matches if file.path in known)]]


def _matches(source: Source, storage: Storage, outside: str | None) -> list[DataFile]:
    try:
        if source.hf:
            from trainer.data.sources.hub import list_hub_files  # Its libraries take seconds to import.

            files = list_hub_files(source)
        elif source.tfds:
            files = list_tfds_files(source, storage)
        else:
            files = storage.match(source.files) if source.files else [storage.describe(PYTHON_DOCS)]
    except UserError:
        raise
    except Exception as error:  # Each remote file system has errors of its own.
        raise RequestError(
            f"Cannot list {source.label}: {error}", hint="Check the path and your access."
        ) from None
    return [file for file in files if not (outside and file.path.startswith(f"{outside}/"))]


def _selected(
    source: Source, matches: list[DataFile], storage: Storage, is_held_out: bool = False
) -> tuple[list[DataFile], list[str]]:
    selection = Selection(source, matches, storage, is_held_out)
    select(selection)
    if not selection.kept and not selection.is_folder and posixpath.basename(source.label).strip("*"):
        return _without_side_files(matches), []  # The pattern names these files explicitly.
    files = _without_side_files([selection.matches[path] for path in selection.kept])
    for file in [file for file in files if file.size in _LFS_POINTER_SIZES][:_POINTERS_LOOKED_FOR]:
        if storage.read_start(file.path, len(_LFS_POINTER)) == _LFS_POINTER:
            raise RequestError(
                f"{file.path} is a Git LFS pointer, and not the data.",
                hint="Run `git lfs pull` in its repository.",
            )
    return files, list(selection.notes())


def _without_side_files(files: list[DataFile]) -> list[DataFile]:
    data_paths = set(without_side_files(file.path for file in files))
    return [file for file in files if file.path in data_paths]


def list_code(transform: str, storage: Storage) -> list[DataFile]:
    main = Path(split_function(transform)[0])
    located = Path(storage.locate(str(main)))
    return [
        storage.describe(str(main.parent / path.relative_to(located.parent))) for path in code_files(located)
    ]
