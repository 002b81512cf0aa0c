"""The files of a user's own program: what is sent to the workers, and the bundle that is stored."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from podctl.deploy.bundle import MAX_SENT_BYTES, MAX_SENT_FILES
from podctl.deploy.launched_files import USER_FILES
from podctl.remote.transfer.bundle import Bundle
from podctl.remote.transfer.copying import list_folder, list_sent
from podctl.remote.transfer.ignore import IgnoreRules
from podctl.remote.worker.files import tree
from podctl.remote.worker.files.secrets import is_dotenv
from podctl.runs.jobs.program_environment import PYTHON_VERSION, Requirements, read_requirements
from podctl.runs.records.record import Run, UserProgram
from trainer.spec.errors import RequestError, first_few

_MAX_NAMED = 12


@dataclass(frozen=True)
class ProgramCode:
    folder: Path | None  # where this machine reads `--code` from
    sent: Bundle | None
    requirements: Requirements | None
    stored: Bundle | None  # the code without its `.env` files, and the requirements, by absolute path
    dotenv_files: list[str]


def current_code(program: UserProgram, say: Callable[[str], None]) -> ProgramCode:
    entries = _list_code(program.code, say) if program.code else []
    dotenv = {entry.path: f"{program.code}/{entry.path}" for entry in entries if _is_dotenv(entry)}
    return _read(program, "", [entry for entry in entries if entry.path not in dotenv], dotenv)


def stored_code(run: Run, program: UserProgram, unpacked: Path) -> ProgramCode:
    """Read the code from the run's stored bundle, and not from this machine's current files."""
    root = unpacked.resolve() / USER_FILES

    def inside(path: Path) -> Path:
        """A bundle may come from a bucket, and must not lead to this machine's own files."""
        if not path.resolve().is_relative_to(root):
            raise RequestError(f"The stored bundle of {run.key} leads outside itself, to {path.resolve()}.")
        return path

    code = program.code and inside(Path(f"{root}{program.code}"))
    if code:
        code.mkdir(parents=True, exist_ok=True)  # An empty folder has no entry in the bundle.
    stored = _read(program, str(root), list(list_folder(code, None)) if code else [], dotenv_files_of(run))
    for path in stored.requirements.files.values() if stored.requirements else ():
        inside(path)
    return stored


def launched_here(run: Run) -> UserProgram | None:
    """Return the program if this machine launched it. Only then are its paths trusted to name local files."""
    return None if run.is_imported(run.attempts[0]) else run.attempts[0].program


def dotenv_files_of(run: Run) -> dict[str, str]:
    """Find the run's `.env` files on this machine, since they are never stored."""
    program, original = run.latest.program, launched_here(run)
    folders = [*filter(None, [original and original.code]), Path.cwd()]
    located = {}
    for name in filter(is_dotenv, program.dotenv_files if program else ()):
        paths = [] if ".." in name.split("/") else [f"{folder}/{name}" for folder in folders]
        if not (path := next(filter(os.path.isfile, paths), None)):
            raise RequestError(
                f"{run.key} was launched with the file {name}, which may hold secrets and so is not stored.",
                hint=f"Put it in {folders[0]}.",
            )
        located[name] = path
    return located


def _read(program: UserProgram, root: str, entries: list[tree.Entry], dotenv: dict[str, str]) -> ProgramCode:
    """Read the program's paths below `root`. `entries` lists its code without the `.env` files."""
    code = program.code and Path(f"{root}{program.code}")
    requirements = None
    if program.requirements:
        requirements = read_requirements(Path(f"{root}{program.requirements}"), code)
    stored = [entry._replace(path=f"{USER_FILES}{program.code}/{entry.path}") for entry in entries]
    if requirements:
        pinned = (code or requirements.path.parent) / PYTHON_VERSION
        # A lock that git ignores is not used.
        needed = [
            path
            for path in (*requirements.files.values(), *filter(Path.is_file, [pinned]))
            if not (code and path == code / "uv.lock")
        ]
        stored += (tree.file_entry(USER_FILES + str(path).removeprefix(root), path.stat()) for path in needed)
    secret = [tree.file_entry(name, os.stat(path)) for name, path in dotenv.items()]
    sent = Bundle(_as_tree([*entries, *secret]), lambda name: dotenv.get(name, f"{code}/{name}"))
    bundle = None
    if code or requirements:
        bundle = Bundle(_as_tree(stored), lambda name: root + name.removeprefix(USER_FILES))
    return ProgramCode(code, sent if code else None, requirements, bundle, list(dotenv))


def _as_tree(entries: Iterable[tree.Entry]) -> list[tree.Entry]:
    """Return the entries without duplicates, sorted, and with an entry for every parent folder."""
    by_path = {entry.path: entry for entry in entries}
    for folder in {str(parent) for path in by_path for parent in PurePosixPath(path).parents[:-1]}:
        if folder not in by_path or by_path[folder].kind != tree.FOLDER:
            by_path[folder] = tree.Entry(folder, tree.FOLDER, 0o755)
    return sorted(by_path.values(), key=lambda entry: entry.path.split("/"))


def _is_dotenv(entry: tree.Entry) -> bool:
    return entry.kind == tree.FILE and is_dotenv(entry.path)


def _list_code(code: Path, say: Callable[[str], None]) -> list[tree.Entry]:
    if not code.is_dir():
        raise RequestError(f"--code: there is no folder {code}.")
    ignored, size = IgnoreRules(code), 0
    entries, keys = [], list[str]()
    for entry in list_sent(code, ignored, keys):
        entries.append(entry)
        size += entry.size
        if len(entries) > MAX_SENT_FILES or size > MAX_SENT_BYTES:
            raise RequestError(
                f"--code: at {code / entry.path}, the folder passes the limit of "
                f"{MAX_SENT_BYTES >> 20} MiB and {MAX_SENT_FILES:,} files that launch sends.",
                hint="List data and environments in a .gitignore there. `podctl push` sends larger folders.",
            )
    if ignored.left_out:
        say(f"Left out by .gitignore: {format_paths(ignored.left_out)}. `git add -f` has a file sent.")
    if keys:
        say(f"Left out as private keys: {format_paths(keys)}. `podctl push FILE DST` sends one by name.")
    return entries


def format_paths(paths: list[str]) -> str:
    """List the first few paths. Shallow ones come first and caches last, as the user cares about them."""
    paths = sorted(paths, key=lambda path: ("__pycache__" in path, path.count("/", 0, -1), path))
    return first_few(paths, _MAX_NAMED)
