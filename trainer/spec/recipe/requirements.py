"""A recipe's `requirements`: packages that are installed beside the trainer's."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from trainer.spec.errors import RequestError
from trainer.spec.recipe.section import InvalidValue
from trainer.spec.text import read_text

MAX_REQUIREMENTS = 500
_MAX_FILE_BYTES = 256 << 10
# The start of PEP 508, which is enough to tell a package from a path or an option. uv checks the rest.
_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*\s*(\[[\w\s,.-]*\])?\s*([<>=!~(;][^\x00-\x1f]*|@ *\S+://.*)?")
_FILE_NAME = re.compile(r"[^@]*\.(txt|whl|zip|tar\.gz)")
_CREDENTIALS = re.compile(r"https?://[^/\s]*@")
_FORM = "Write a name with any versions, as in einops>=0.8, or NAME @ URL."


def _check_requirements(given: Any) -> Any:
    if given is None or (isinstance(given, str) and given.lower().endswith(".txt")):
        return given or []
    if not isinstance(given, list) or len(given) > MAX_REQUIREMENTS:
        problem = f"should be a list of up to {MAX_REQUIREMENTS} packages, or a .txt file of them"
        raise InvalidValue("", problem, "For example: requirements: [einops>=0.8]")
    for text in given:
        if not (isinstance(text, str) and _REQUIREMENT.fullmatch(text)) or _FILE_NAME.fullmatch(text):
            shown = _CREDENTIALS.sub("https://", repr(text))
            raise InvalidValue(
                "", f"{shown:.80} is not a package", f"{_FORM} Paths and pip's options are not read."
            )
        if _CREDENTIALS.search(text):
            problem = "a URL has a user or a token in it, which would be stored with the run"
            raise InvalidValue("", problem, "Put those in the workers' ~/.netrc.")
    return given


# A file's name, until the recipe is resolved. A stored recipe has its lines.
Requirements = Annotated[list[str] | str, BeforeValidator(_check_requirements)]


def read_requirements(path: Path) -> list[str]:
    found: list[str] = []
    for number, line in enumerate(read_text(path, _MAX_FILE_BYTES).splitlines(), 1):
        if text := re.sub(r"(^|\s)#.*", "", line).strip():
            try:
                found = _check_requirements([*found, text])
            except InvalidValue as error:
                raise RequestError(f"{path}:{number}: {error}.", hint=error.hint) from None
    return found
