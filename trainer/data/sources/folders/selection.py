"""The files that a source matched, and what has been found out about each."""

import fnmatch
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.data.sources.data_file import DataFile
from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError, first_few
from trainer.spec.recipe.source import Source
from trainer.spec.sources.files import find_markers, is_folder
from trainer.spec.text import decode

DEFAULT_SPLIT = "train"
NOT_DATA = "not data"
_MAX_MARK_BYTES = 16 << 20


class Selection:
    def __init__(self, source: Source, matches: list[DataFile], storage: Storage, is_held_out: bool) -> None:
        self.is_held_out = is_held_out
        self.source, self.storage, self.pattern = source, storage, source.label
        self.matches = {file.path: file for file in matches}
        self.is_folder = is_folder(self.pattern, self.matches)
        self._with_marks = sorted(
            {*self.matches, *find_markers(self.pattern, [*self.matches], storage.paths)}
        )
        self.base = posixpath.commonprefix([*self.matches]).rpartition("/")[0]
        self.left_out: dict[str, str] = {}  # path to reason
        self.splits: dict[str, str] = {}  # path to split, where that is known
        self.has_configs = False
        self.remarks: list[str] = []

    @property
    def kept(self) -> list[str]:
        return [path for path in self.matches if path not in self.left_out]

    def folders_with(self, name: str) -> list[str]:
        """Return the folders that hold a file of this name, the outermost first."""
        folders = (path.removesuffix(f"/{name}") for path in self._with_marks if path.endswith(f"/{name}"))
        return sorted(folders, key=len)

    def below(self, folder: str) -> list[str]:
        return [path for path in self.matches if path.startswith(f"{folder}/") and path not in self.left_out]

    def directly_in(self, folder: str) -> list[str]:
        return [path for path in self.below(folder) if posixpath.dirname(path) == folder]

    def would_match(self, path: str) -> bool:
        return self.is_folder or fnmatch.fnmatchcase(path, self.pattern.replace("**/", "*"))

    def leave_out(self, paths: Iterable[str], reason: str) -> None:
        for path in paths:
            self.left_out.setdefault(path, reason)

    def set_splits(self, files_by_split: dict[str, list[str]]) -> None:
        # A file may be in several splits, such as `train` and `all`. The requested one wins.
        for split in sorted(files_by_split, key=lambda split: split != self.source.split):
            for path in files_by_split[split]:
                self.splits.setdefault(path, split)

    def read_text(self, path: str) -> str:
        return re.sub(r"\r\n?", "\n", decode(self.storage.read_start(path, _MAX_MARK_BYTES), "replace"))

    def read_json(self, path: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.read_text(path)))
        except (ValueError, TypeError, RecursionError):
            raise damaged(path) from None

    def name_of(self, path: str) -> str:
        return path.removeprefix(f"{self.base}/")

    def notes(self) -> Iterator[str]:
        by_reason = defaultdict(list)
        for path, reason in self.left_out.items():
            by_reason[reason].append(self.name_of(path))
        if by_reason:
            groups = (f"{first_few(names)} ({reason})" for reason, names in by_reason.items())
            yield f"left out {'; '.join(groups)}."
        yield from self.remarks


def damaged(path: str) -> RequestError:
    return RequestError(f"{path} is damaged.", hint="Save or copy the data set again.")
