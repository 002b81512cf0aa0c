"""Recognize the files that hold secrets, which are never put in a bundle or in storage."""

from __future__ import annotations

import os
import re

_DOTENV = re.compile(r"\.env(rc|[._-].*)?|.+\.env|\.netrc|\.pypirc|\.git-credentials", re.IGNORECASE)
_DOTENV_EXAMPLE = re.compile(r".*[._-](example|sample|template|dist)", re.IGNORECASE)
_LARGEST_KEY_BYTES = 32 << 10
# This matches PEM, OpenSSH, PGP and PuTTY keys, and Google's service account and user credentials.
_PRIVATE_KEY = re.compile(
    rb"^(-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----\s*$|PuTTY-User-Key-File-\d)"
    rb'|\A\W*\{.*("private_key"\s*:\s*"-----BEGIN |"type"\s*:\s*"authorized_user")',
    re.MULTILINE | re.DOTALL,
)
_KEY_WORDS = (b"-----BEGIN ", b"PuTTY-User", b"authorized_user")
# Source code and data sets may quote a key, and the run needs them.
_NEVER_A_KEY = (".py", ".md", ".rst", ".jsonl", ".csv", ".tsv")


def is_dotenv(path: str | os.PathLike[str]) -> bool:
    name = os.path.basename(path)
    return bool(_DOTENV.fullmatch(name)) and not _DOTENV_EXAMPLE.fullmatch(name)


def is_private_key(path: str | os.PathLike[str]) -> bool:
    """Check the file's content, because a key may have any name."""
    try:
        if os.fspath(path).endswith(_NEVER_A_KEY) or os.path.getsize(path) > _LARGEST_KEY_BYTES:
            return False
        with open(path, "rb") as file:
            content = file.read()
        # A push reads every small file, and the pattern is much slower than a search for its words.
        return any(word in content for word in _KEY_WORDS) and bool(_PRIVATE_KEY.search(content))
    except OSError:  # Whoever copies the file reports this.
        return False


def is_secret_file(path: str | os.PathLike[str]) -> bool:
    return is_dotenv(path) or is_private_key(path)
