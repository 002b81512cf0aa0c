"""The files by which a folder shows who wrote it. Launch sends them with a source."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Callable, Iterable

from trainer.spec.sources.files import PREPARED_MANIFEST, is_url

CARD, CARD_YAML, GIT_ATTRIBUTES = "README.md", ".huggingface.yaml", ".gitattributes"
SAVED_STATE, SAVED_DICT, DATASET_INFO = "state.json", "dataset_dict.json", "dataset_info.json"
HUB_CACHE_BRANCH, HUDI_PROPERTIES = "refs/main", ".hoodie/hoodie.properties"

_SAVED = (SAVED_STATE, SAVED_DICT, DATASET_INFO)
_HIDDEN = (CARD_YAML, GIT_ATTRIBUTES, HUDI_PROPERTIES)
_TABLE_NAME = re.compile(r"_SUCCESS|_(common_)?metadata|_temporary|_delta_log|_spark_metadata|part-\d{5}-.*")
_PARTITION = re.compile(r"([^=]+)=(.*)")


def is_folder(pattern: str, matches: Iterable[str]) -> bool:
    """Whether `pattern` named a folder, and so stood for every file below it."""
    last = posixpath.basename(pattern)
    return not any(fnmatch.fnmatchcase(posixpath.basename(path), last) for path in matches)


def find_marks(pattern: str, matches: list[str], match: Callable[[str], list[str]]) -> list[str]:
    """Those that may not be among the `matches`: hidden ones, and the ones beside what a glob matches."""
    if is_folder(pattern, matches):
        # A bucket's listing has the hidden files already.
        patterns = [] if is_url(pattern) else [f"{pattern.rstrip('/')}/**/{name}" for name in _HIDDEN]
    else:
        parts = pattern.split("/")
        first = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        names = ("*.json",) if is_url(pattern) else (*_SAVED, *_HIDDEN)  # Each costs a listing of a bucket.
        patterns = ["/".join([*parts[:depth], name]) for depth in range(first, len(parts)) for name in names]
    endings = tuple(f"/{name}" for name in (*_SAVED, *_HIDDEN))
    return sorted({path for each in patterns for path in match(each) if path.endswith(endings)})


def partition_in(name: str) -> tuple[str, str] | None:
    """Of a folder named as Hive names them, such as `lang=no`."""
    found = _PARTITION.fullmatch(name)
    return (found[1], found[2]) if found else None


def is_table_mark(name: str) -> bool:
    return bool(_TABLE_NAME.fullmatch(name) or partition_in(name))


def has_marks(paths: Iterable[str]) -> bool:
    """By names alone. If not, every file is data."""
    names = {name for path in paths for name in path.split("/")}
    return bool(names & {CARD, PREPARED_MANIFEST, *_SAVED, *_HIDDEN, "snapshots"}) or any(
        map(is_table_mark, names)
    )
