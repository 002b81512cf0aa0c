"""The two rules of every stored file: it appears whole or not at all, and its reader checks its version.

Code that runs on a worker before any environment exists cannot import this module. It writes with
`podctl.remote.worker.system.disk.write_atomically`.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainer.spec.errors import FinalError, UserError


@contextlib.contextmanager
def atomic_file(
    path: Path, *, prefix: str = ".", is_private: bool = False, is_durable: bool = False
) -> Iterator[Path]:
    """Yield a temporary path to write, and then rename it to `path`. After an error, this draft is removed.

    The draft's name is `prefix` and 16 hexadecimal digits. Only the user can read a private file. A durable
    file is synced before it is renamed, so that even a power cut cannot leave a partial file at `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(prefix + os.urandom(8).hex())
    try:
        if is_private:
            draft.touch(0o600, exist_ok=False)
        yield draft
        if is_durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_version(
    version: object,
    current: int,
    name: str,
    *,
    released: Collection[int] = (),
    error: type[UserError] = FinalError,
) -> None:
    """Raise `error` unless a file's `version` is the current one, or an earlier one that is in `released`.

    A value that is no version at all raises `ValueError`, as other damage to a JSON file does.
    """
    if type(version) is not int or version < 1:
        raise ValueError(f"{name} has no valid version")
    if version > current:
        raise error(f"{name} was written by a newer podctl.", hint="Upgrade podctl.")
    if version != current and version not in released:
        raise error(
            f"{name} has format version {version}, which no release of podctl wrote. "
            "It comes from a development version or is damaged.",
            hint="Open it with the podctl that wrote it, or move it away.",
        )


def parse_versioned(
    content: bytes | None, current: int, name: str, *, error: type[UserError] = FinalError
) -> dict[str, Any]:
    """Return a JSON file's fields after `check_version`. A missing or damaged file has no fields."""
    try:
        fields = json.loads(content or b"")
        check_version(fields["version"], current, name, error=error)
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
    return fields
