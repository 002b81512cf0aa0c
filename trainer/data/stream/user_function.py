"""Load a `file.py:function` of the user's, seed its generators, and say at which line it failed."""

import contextlib
import copy
import functools
import importlib.util
import inspect
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.sources.storage import Storage
from trainer.data.stream.shares import stable_hash
from trainer.spec.errors import RequestError, UserError, suggest
from trainer.spec.recipe.user_code import code_files, parse_code, split_function

# Users' functions are called on several threads, and the random generators are global.
_calling = threading.Lock()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed `random` and NumPy for the block, so that a resume draws the same numbers."""
    with _calling:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


class UserFunction:
    """A function or class in the user's code."""

    def __init__(self, name: str, role: str, storage: Storage) -> None:
        (self._path, self.name), self._role = split_function(name), role
        self._located = storage.locate(self._path)
        self.call = self._load()

    def _load(self) -> Callable[..., Any]:
        try:
            with seeded(0):
                names = _run_module(self._located, os.stat(self._located).st_mtime_ns)
        except (Exception, SystemExit) as error:
            hint = (
                "It may import the trainer's packages, the files beside it, and the recipe's `requirements`."
            )
            raise RequestError(
                f"Cannot load the {self._role} {self.describe(error)}.",
                hint=hint if isinstance(error, ImportError) else None,
            ) from None
        functions = [name for name, value in names.items() if callable(value)]
        if self.name not in functions:
            noun, plural = ("class", "classes") if self.name[0].isupper() else ("function", "functions")
            raise RequestError(
                f"{self._path} has no {noun} '{self.name}'.", hint=suggest(self.name, functions, plural)
            )
        return names[self.name]

    def with_options(self, first: Any, options: Mapping[str, Any], key: str) -> Any:
        """Call it with `first`, and with `options` as keyword arguments. `key` names those in the recipe."""
        is_class = inspect.isclass(self.call)
        signature = inspect.signature(self.call.__init__ if is_class else self.call)  # type: ignore[misc]
        try:
            signature.bind(*([None, first] if is_class else [first]), **options)  # None stands for `self`.
        except TypeError as error:
            hint = f"It is called with one argument, and with each of {key} as a keyword argument."
            raise self.error(f"cannot be called: {error}", hint) from None
        with self.reporting_errors():
            return self.call(first, **copy.deepcopy(options))

    @contextlib.contextmanager
    def reporting_errors(self, *, only_user_code: bool = False) -> Iterator[None]:
        """Turn an exception into a `RequestError`. With `only_user_code`, it must pass through user code."""
        try:
            yield
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            if only_user_code and not self._line_of(error):
                raise
            raise RequestError(f"The {self._role} failed {self.describe(error).rstrip('.')}.") from None

    def error(self, problem: str, hint: str | None = None) -> RequestError:
        """Return an error for an invalid result. That has no traceback, so it cites the definition's line."""
        return RequestError(f"The {self._role} {self.name} at {self._definition()} {problem}.", hint=hint)

    def describe(self, error: BaseException) -> str:
        words = " ".join(str(error).partition("\n\n")[0].split())
        return f"at {self._line_of(error) or self._definition()}: {type(error).__name__}: {words:.300}"

    def _line_of(self, error: BaseException) -> str | None:
        """Find the user's line. For an error in the backward pass, JAX puts those frames in its cause."""
        main = Path(self._located)
        user_files = set(code_files(main)) if main.is_file() else set()
        for exception in filter(None, (error, error.__cause__)):
            for frame in reversed(traceback.extract_tb(exception.__traceback__)):
                if (file := Path(frame.filename)) in user_files:
                    return f"{Path(self._path).parent / file.relative_to(main.parent)}:{frame.lineno}"
        return None

    def _definition(self) -> str:
        body = parse_code(Path(self._located)).body if os.path.isfile(self._located) else []
        lines = [node.lineno for node in body if getattr(node, "name", None) == self.name]
        return f"{self._path}:{lines[-1]}" if lines else self._path


@functools.cache
def _run_module(path: str, modified: int) -> dict[str, Any]:
    specification = importlib.util.spec_from_file_location(f"transform_{stable_hash(path):x}", path)
    assert specification is not None
    assert specification.loader is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.append(os.path.dirname(path))  # It goes last, so that no file there hides a library.
    specification.loader.exec_module(module)
    return vars(module)
