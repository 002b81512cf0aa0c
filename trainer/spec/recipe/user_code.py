"""The files behind `file.py:function`: that file, and the modules beside it that it imports."""

import ast
from collections.abc import Iterator
from pathlib import Path

from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

MAX_FILES = 200
_MAX_FILE_BYTES = 4 << 20


def split_function(name: str) -> tuple[str, str]:
    path, _, function = name.rpartition(":")
    return path, function


def check_function(name: str | None) -> str | None:
    if name is not None:
        path, function = split_function(name)
        if not (path.endswith(".py") and function.isidentifier()):
            raise ValueError("should be FILE.py:FUNCTION")
    return name


def code_files(main: Path) -> list[Path]:
    found, waiting = {main}, [main]
    while waiting:
        for name in _imported_names(waiting.pop()):
            module, package = main.with_name(f"{name}.py"), main.with_name(name)
            fresh = {path for path in (module, *package.glob("**/*.py")) if path.is_file()} - found
            found |= fresh
            waiting += fresh
        if len(found) > MAX_FILES:
            raise RequestError(f"{main} imports more than the limit of {MAX_FILES} files from its folder.")
    return sorted(found)


def parse_code(path: Path) -> ast.Module:
    try:
        return ast.parse(read_text(path, _MAX_FILE_BYTES), str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, problem = getattr(error, "lineno", None) or 1, getattr(error, "msg", "nested too deeply")
        raise RequestError(f"{path}:{line}: this is not valid Python: {problem}.") from None


def _imported_names(path: Path) -> Iterator[str]:
    for node in ast.walk(parse_code(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
