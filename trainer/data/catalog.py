"""The files behind each source: listed once, by one process, and then kept in every checkpoint."""

from dataclasses import asdict
from typing import Any

from trainer.data.storage import PYTHON_DOCS, DataFile, Storage
from trainer.spec.errors import RequestError
from trainer.spec.files import format_of
from trainer.spec.keys import dotted
from trainer.spec.recipe import Recipe, Source

# By the source's key in the recipe, such as "data.sources.0". Plain values, to be sent and saved as JSON.
Catalog = dict[str, list[dict[str, Any]]]


def build_catalog(recipe: Recipe, storage: Storage, saved: Catalog | None = None) -> Catalog:
    """List every source. With `saved`, Hub sources stay at their commit and the others must be unchanged."""
    catalog: Catalog = {}
    for path, source in recipe.sources_by_key.items():
        key = dotted(path)
        catalog[key] = saved[key] if saved and source.hf else list(map(asdict, _list_files(source, storage)))
        if saved and saved[key] != catalog[key]:
            before, now = ({file["path"]: file for file in files} for files in (saved[key], catalog[key]))
            changed = min(name for name in before | now if before.get(name) != now.get(name))
            raise RequestError(
                f"{key} changed since the checkpoint: {changed} was added, removed or edited.",
                hint="Put the data back as it was (for a builtin, use the same Python), or launch a new run.",
            )
    return catalog


def _list_files(source: Source, storage: Storage) -> list[DataFile]:
    if source.hf:
        from trainer.data.hub import list_hub_files  # `datasets` takes seconds to import.

        files = list_hub_files(source)
    elif source.files:
        try:
            files = storage.match(source.files)
        except (OSError, ValueError, ImportError) as error:
            raise RequestError(f"Cannot read {source.files}: {error}") from None
    else:
        files = [storage.describe(PYTHON_DOCS)]
    if not files:
        raise RequestError(f"No data file matches {source.label}.", hint="Check the path in the recipe.")
    for file in files:
        format_of(file.path)
    return files
