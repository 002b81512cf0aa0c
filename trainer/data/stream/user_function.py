"""Load a `file.py:function` of the user's, and call it with seeded generators."""

import contextlib
import functools
import importlib.util
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainer.data.sources.storage import Storage
from trainer.data.stream.shares import stable_hash
from trainer.spec.errors import RequestError, suggest
from trainer.spec.recipe.user_code import split_function

# Such functions are called on several threads, and the generators that are seeded are global.
_calling = threading.Lock()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`random` and NumPy, so that a resume draws the same numbers."""
    with _calling:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


class UserFunction:
    def __init__(self, name: str, role: str, storage: Storage) -> None:
        self._path, self.name = split_function(name)
        self._located = storage.locate(self._path)
        self.call = self._load(role)

    def _load(self, role: str) -> Callable[..., Any]:
        try:
            with seeded(0):
                names = _run_module(self._located, os.stat(self._located).st_mtime_ns)
        except (Exception, SystemExit) as error:
            hint = "It may import the trainer's packages and the files beside it."
            raise RequestError(
                f"Cannot load the {role} {self.describe(error)}.",
                hint=hint if isinstance(error, ImportError) else None,
            ) from None
        functions = [name for name, value in names.items() if callable(value)]
        if self.name not in functions:
            raise RequestError(
                f"{self._path} has no function '{self.name}'.",
                hint=suggest(self.name, functions, "functions"),
            )
        return names[self.name]

    def describe(self, error: BaseException) -> str:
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
    specification.loader.exec_module(module)
    return vars(module)
