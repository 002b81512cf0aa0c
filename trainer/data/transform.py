"""Load and call the user's own function on a record."""

import functools
import importlib.util
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from trainer.data.formats.reader import BadRecord, Record
from trainer.data.shares import stable_hash
from trainer.data.storage import Storage
from trainer.spec.errors import RequestError, suggest
from trainer.spec.user_code import split_function

MAX_OUTPUTS = 1_000_000

# Held-out and training records are read on two threads, and the generators that are seeded are global.
_calling = threading.Lock()


class Transform:
    def __init__(self, name: str, text_field: str, storage: Storage) -> None:
        self._path, self._name = split_function(name)
        self._located, self._text_field = storage.locate(self._path), text_field
        self._function = self._load()

    def __call__(self, record: Record, seed: int) -> list[Record]:
        """`random` and NumPy are seeded for each record, so that a resume draws the same numbers."""
        with _calling:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                return self._records(self._function(record))
            except BadRecord:
                raise
            except (Exception, SystemExit) as error:
                raise BadRecord(
                    f"the transform failed on this record, {self._describe(error)}", "Mend the transform."
                ) from None

    def _records(self, result: Any) -> list[Record]:
        is_several = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
        records = []
        for item in result if is_several else [result]:
            if isinstance(item, str | Mapping):
                records.append({self._text_field: item} if isinstance(item, str) else dict(item))
            elif item is not None:
                raise BadRecord(
                    f"{self._name}() gave {item!r:.40} for this record",
                    "Return a dict or a string, None to drop the record, or a list or generator of them.",
                )
            if len(records) > MAX_OUTPUTS:
                raise BadRecord(f"{self._name}() gave more than the limit of {MAX_OUTPUTS:,} records for it")
        return records

    def _load(self) -> Callable[[Record], Any]:
        try:
            with _calling:
                names = _run_module(self._located, os.stat(self._located).st_mtime_ns)
        except (Exception, SystemExit) as error:
            hint = "It may import the trainer's packages and the files beside it."
            raise RequestError(
                f"Cannot load the transform {self._describe(error)}.",
                hint=hint if isinstance(error, ImportError) else None,
            ) from None
        functions = [name for name, value in names.items() if callable(value)]
        if self._name not in functions:
            raise RequestError(
                f"{self._path} has no function '{self._name}'.",
                hint=suggest(self._name, functions, "functions"),
            )
        return names[self._name]

    def _describe(self, error: BaseException) -> str:
        own = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._located
        ]
        return f"at {self._path}{f':{own[-1].lineno}' if own else ''}: {type(error).__name__}: {error!s:.300}"


@functools.cache
def _run_module(path: str, modified: int) -> dict[str, Any]:
    specification = importlib.util.spec_from_file_location(f"transform_{stable_hash(path):x}", path)
    assert specification is not None
    assert specification.loader is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.append(os.path.dirname(path))  # last, so that a file beside it never hides one of our libraries
    random.seed(0)
    np.random.seed(0)
    specification.loader.exec_module(module)
    return vars(module)
