"""The files behind each source: listed once, by one process, and then kept in every checkpoint."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer.data.sources.data_file import DataFile
from trainer.data.sources.storage import PYTHON_DOCS, Storage
from trainer.data.sources.tfds import list_tfds_files
from trainer.spec.errors import RequestError, UserError
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.user_code import code_files, split_function
from trainer.spec.sources.files import PLAIN_TEMPLATE, format_of, without_side_files
from trainer.spec.text import read_text

# By the source's key in the recipe, such as "data.sources.0". Plain values, to be sent and saved as JSON.
Catalog = dict[str, list[dict[str, Any]]]


def build_catalog(spec: StreamSpec, storage: Storage, saved: Catalog | None = None) -> Catalog:
    """List every source. With `saved`, Hub sources stay at their commit and the others must be unchanged."""
    catalog: Catalog = {}
    for path, source in spec.data.sources_by_key.items():
        if not (saved and source.hf):
            catalog[dotted(path)] = list(map(asdict, list_files(source, storage)))
        if source.transform:
            catalog[f"{dotted(path)}.transform"] = list(map(asdict, list_code(source.transform, storage)))
    if spec.chat_template and spec.chat_template != PLAIN_TEMPLATE:
        read_text(Path(storage.locate(spec.chat_template)))  # names a missing one
        catalog["chat_template"] = [asdict(storage.describe(spec.chat_template))]
    if saved:
        for key, files in catalog.items():
            _check_unchanged(key, saved[key], files)
    return saved or catalog


def _check_unchanged(key: str, saved: list[dict[str, Any]], listed: list[dict[str, Any]]) -> None:
    before, now = ({file["path"]: DataFile(**file) for file in files} for files in (saved, listed))
    for path in sorted(before | now):
        old, new = before.get(path), now.get(path)
        if old and new and old.is_unchanged(new):
            continue
        raise RequestError(
            f"{key} changed since the checkpoint: {path} was "
            f"{'edited' if old and new else 'removed' if old else 'added'}.",
            hint="Put it back as it was (for a builtin, use the same Python), or launch a new run.",
        )


def list_files(source: Source, storage: Storage) -> list[DataFile]:
    try:
        if source.hf:
            from trainer.data.sources.hub.listing import (
                list_hub_files,  # Its libraries take seconds to import.
            )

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
    wanted = set(without_side_files(file.path for file in files))
    files = [file for file in files if file.path in wanted]
    if not files:
        raise RequestError(f"No data file matches {source.label}.", hint="Check the path in the recipe.")
    for file in files:
        format_of(file.path)
    return files


def list_code(transform: str, storage: Storage) -> list[DataFile]:
    main = Path(split_function(transform)[0])
    located = Path(storage.locate(str(main)))
    return [
        storage.describe(str(main.parent / path.relative_to(located.parent))) for path in code_files(located)
    ]
