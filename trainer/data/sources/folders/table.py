"""A table as Spark, Hive, Dask and pyarrow write one: parts, in folders named after partition columns."""

import itertools
import re
from typing import Any
from urllib.parse import unquote

from trainer.data.sources.folders.selection import NOT_DATA, Selection
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import HUDI_PROPERTIES, is_table_marker, partition_in

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_columns(path: str) -> dict[str, Any]:
    """Parse the `name=value` folders directly above a file.

    >>> partition_columns("/lr=3/table/year=2024/site=a%2Fb/part-0.parquet")
    {'site': 'a/b', 'year': 2024}
    """
    pairs = itertools.takewhile(bool, map(partition_in, reversed(path.split("/")[:-1])))
    return {unquote(name): _value_of(unquote(text)) for name, text in filter(None, pairs)}


def _value_of(text: str) -> Any:
    return None if text == _NULL else int(text) if _WHOLE_NUMBER.fullmatch(text) else text


def classify_files(selection: Selection) -> None:
    for folder in selection.folders_with(HUDI_PROPERTIES):
        raise _versioned(folder, "Hudi")
    names = {path: selection.name_of(path).split("/") for path in selection.kept}
    roots = {root for parts in names.values() if (root := _root_of(parts)) is not None}
    for path, parts in names.items():
        if "_delta_log" in parts:
            raise _versioned(path.partition("/_delta_log/")[0], "Delta")
        depth = next((depth for depth in range(len(parts)) if tuple(parts[:depth]) in roots), None)
        if depth is None:
            continue
        if "_temporary" in parts[depth:]:
            selection.leave_out([path], "of a job that has not finished")
        elif path.endswith("_$folder$") or any(_is_hidden(name) for name in parts[depth:]):
            selection.leave_out([path], NOT_DATA)


def _root_of(parts: list[str]) -> tuple[str, ...] | None:
    """Return the table's root folder, if this path belongs to a table. A file's name is no partition."""
    marks = [is_table_marker(name) and not (name is parts[-1] and partition_in(name)) for name in parts]
    return tuple(parts[: marks.index(True)]) if any(marks) else None


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", ".")) and not partition_in(name)


def _versioned(folder: str, kind: str) -> RequestError:
    return RequestError(
        f"{folder} is a {kind} table, whose files also hold deleted rows and earlier versions.",
        hint="Write its present rows as plain Parquet, and name that folder.",
    )
