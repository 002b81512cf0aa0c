"""The worker's end of `podctl rm`, `gc` and `checkpoints`. Only what podctl wrote is ever removed."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Iterator

from ..files import removal
from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.errors import Refusal
from ..protocol.facts import Removal
from ..system import disk, processes
from .transfers import mirror_of

_OF_AN_ATTEMPT = re.compile(
    r"""attempt-\d+/worker-\d+/(
        (state|recipe|stop|profile)\.json | runner\.(lock|log) | stop\.(pipe|taken) | reserve | log(\.\d+)?
        | events\.jsonl | record/(run|attempt-\d+/final)\.json | stacks/\d+ | (profiles|tpu_logs|wandb)/.+
    )""",
    re.VERBOSE,
)
_BYTECODE = re.compile(r"(.*/)?__pycache__/[^/]+\.pyc")
_BUNDLE = re.compile(r"[0-9a-f]{16}")
_ENVIRONMENT = re.compile(r"(own|(train|gpu|tpu)(\+\w+)*-3\.\d+)-[0-9a-f]{12}-\w+")


@implements(calls.list_files)
def list_files(folder: str) -> dict[str, int]:
    return removal.files_below(Path(os.path.expanduser(folder)))


@implements(calls.claimed_by)
def claimed_by(path: str) -> str | None:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return json.loads(Path(os.path.expanduser(path)).read_bytes())["run"]
    return None


@implements(calls.remove_files)
def remove_files(folder: str, names: list[str]) -> None:
    removal.remove_files(Path(os.path.expanduser(folder)), names)


@implements(calls.remove_run)
def remove_run(folder: str, is_dry: bool) -> Removal | None:
    path = disk.root() / "runs" / folder
    if any(map(disk.is_locked, path.glob("attempt-*/worker-*/runner.lock"))):
        raise Refusal("a runner of that run is still there.", "Stop the run first.")
    staged = {
        f"code/{code.name}/{name}"
        for code in path.glob("code/*")
        for name in mirror_of(str(code)).untouched()
    }
    return _remove_own(path, staged, is_dry)


@implements(calls.remove_unused)
def remove_unused(keeping: list[str], only: list[str] | None, is_dry: bool) -> list[Removal]:
    # A run of an earlier release, and a tool, hold no lock.
    in_processes = "".join(
        processes.read(pid, name) for pid in processes.all_pids() for name in ("cmdline", "environ")
    )
    removed = []
    for path in _candidates(keeping):
        if path.name in in_processes or (only is not None and str(path) not in only):
            continue
        if held := disk.lock(disk.use_lock(path)):
            with held:
                removed.append(
                    _remove_bundle(path, is_dry)
                    if _BUNDLE.fullmatch(path.name)
                    else _remove_whole(path, is_dry)
                )
    return list(filter(None, removed))


def _candidates(keeping: list[str]) -> Iterator[Path]:
    for parent, pattern in (
        (disk.root() / "bundles", _BUNDLE),
        (disk.cache() / "environments", _ENVIRONMENT),
    ):
        for path in sorted(parent.glob("*")):
            if pattern.fullmatch(path.name) and not (
                path.is_symlink() or any(each in path.name for each in keeping)
            ):
                yield path


def _remove_bundle(path: Path, is_dry: bool) -> Removal | None:
    return _remove_own(path, mirror_of(str(path)).untouched(), is_dry)


def _remove_own(path: Path, staged: set[str], is_dry: bool) -> Removal | None:
    sizes = removal.files_below(path, with_links=True)
    own = [
        name
        for name in sizes
        if name in staged or _OF_AN_ATTEMPT.fullmatch(name) or _BYTECODE.fullmatch(name)
    ]
    if own and not is_dry:
        removal.remove_files(path, own)
        if len(own) == len(sizes):
            removal.remove_empty_folders(path)
    size = sum(sizes[name] for name in own)
    return Removal(path=str(path), size=size, others=len(sizes) - len(own)) if sizes else None


def _remove_whole(environment: Path, is_dry: bool) -> Removal:
    size = sum(removal.files_below(environment).values())
    if not is_dry:
        with contextlib.suppress(FileNotFoundError):
            (environment / "complete").unlink()  # first, so that what a fault leaves is never used
        shutil.rmtree(environment)
    return Removal(path=str(environment), size=size, others=0)
