"""The user's code in a recipe: each `file.py:name`, the modules that it imports, and its `requirements`."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, JsonValue, WithJsonSchema

from trainer.spec.errors import RequestError
from trainer.spec.recipe.section import InvalidValue, Name
from trainer.spec.text import read_text

MAX_FILES = 200
_MAX_FILE_BYTES = 4 << 20


def split_function(name: str) -> tuple[str, str]:
    path, _, function = name.rpartition(":")
    return path, function


def _check_name(name: str, kind: str) -> str:
    path, function = split_function(name)
    if not (path.endswith(".py") and function.isidentifier()):
        raise ValueError(f"should be FILE.py:{kind}")
    return name


def _check_options(options: Any) -> Any:
    for key, value in options.items() if isinstance(options, dict) else ():
        if not (isinstance(key, str) and key.isidentifier()):
            raise InvalidValue("", f"{key!r:.60} cannot be the name of a Python argument")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            problem = f"should be a finite number, text, true, false, a list or a mapping, not {value!r:.60}"
            raise InvalidValue(key, problem, "Put quotes around a date.") from None
    return {} if options is None else options


_IN_A_FILE = WithJsonSchema({"type": "string", "pattern": r"\.py:[^:]+$"})
FunctionName = Annotated[Name, AfterValidator(lambda name: _check_name(name, "FUNCTION")), _IN_A_FILE]
ClassName = Annotated[Name, AfterValidator(lambda name: _check_name(name, "CLASS")), _IN_A_FILE]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_check_options)]  # keyword arguments


def check_has_code(options: Options, name: str | None, key: str) -> None:
    if options and not name:
        raise InvalidValue("options", f"nothing reads them without {key}", "Set that key, or remove them.")


def code_files(main: Path) -> list[Path]:
    files, waiting = {main}, [main]
    while waiting:
        for name in _imported_names(waiting.pop()):
            module, package = main.with_name(f"{name}.py"), main.with_name(name)
            fresh = {path for path in (module, *package.glob("**/*.py")) if path.is_file()} - files
            files |= fresh
            waiting += fresh
        if len(files) > MAX_FILES:
            raise RequestError(f"{main} imports more than the limit of {MAX_FILES} files from its folder.")
    return sorted(files)


def code_digests(main: Path) -> dict[str, str]:
    """Map each code file's path, relative to the folder of `main`, to a hash that ignores line endings."""
    texts = {path: "\n".join(read_text(path, _MAX_FILE_BYTES).splitlines()) for path in code_files(main)}
    return {
        str(path.relative_to(main.parent)): hashlib.sha256(text.encode()).hexdigest()
        for path, text in texts.items()
    }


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


MAX_REQUIREMENTS = 500
# This checks enough of PEP 508 to tell a package from a path or an option. uv checks the rest.
_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*\s*(\[[\w\s,.-]*\])?\s*([<>=!~(;][^\x00-\x1f]*|@ *\S+://.*)?")
_FILE_NAME = re.compile(r"[^@]*\.(txt|whl|zip|tar\.gz)")
_CREDENTIALS = re.compile(r"https?://[^/\s]*@")
_FORM = "Write a name with any versions, as in einops>=0.8, or NAME @ URL."


def _check_requirements(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value.lower().endswith(".txt")):
        return value or []
    if not isinstance(value, list) or len(value) > MAX_REQUIREMENTS:
        problem = f"should be a list of up to {MAX_REQUIREMENTS} packages, or a .txt file of them"
        raise InvalidValue("", problem, "For example: requirements: [einops>=0.8]")
    for text in value:
        if not (isinstance(text, str) and _REQUIREMENT.fullmatch(text)) or _FILE_NAME.fullmatch(text):
            shown = _CREDENTIALS.sub("https://", repr(text))
            raise InvalidValue(
                "", f"{shown:.80} is not a package", f"{_FORM} Paths and pip's options are not read."
            )
        if _CREDENTIALS.search(text):
            problem = "a URL has a user or a token in it, which would be stored with the run"
            raise InvalidValue("", problem, "Put those in the workers' ~/.netrc.")
    return value


# A string names a file. Resolving the recipe replaces it with that file's lines.
Requirements = Annotated[list[str] | str, BeforeValidator(_check_requirements)]


def read_requirements(path: Path) -> list[str]:
    packages: list[str] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if text := re.sub(r"(^|\s)#.*", "", line).strip():
            try:
                packages = _check_requirements([*packages, text])
            except InvalidValue as error:
                raise RequestError(f"{path}:{number}: {error}.", hint=error.hint) from None
    return packages
