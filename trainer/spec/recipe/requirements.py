"""A recipe's `requirements`: packages that are installed beside the trainer's."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from trainer.spec.errors import RequestError
from trainer.spec.recipe.section import InvalidValue
from trainer.spec.text import read_text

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
