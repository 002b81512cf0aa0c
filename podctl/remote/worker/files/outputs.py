"""Find the outputs that exist only on this worker's own disk, and have them copied to storage.

The copy is made before the pod is deleted or may be preempted. `trainer.uploader.rescue` makes it, since a
bucket needs libraries.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Callable, Iterator

from ..protocol.errors import Refusal
from ..protocol.facts import RunOutputs
from ..protocol.state import VERSION
from ..system import disk
from . import records
from .mirror import worker_mirror
from .secrets import is_secret_file

# Each attempt's folder has one of these, which says where the run writes.
RECIPE, PROGRAM = "recipe.json", "program.json"
COPIED = "copied.json"  # in a run's folder; lists the outputs that are already in storage

_PODCTL_FILE = re.compile(
    r"""attempt-\d+/worker-\d+/(
        (state|recipe|program|stop|profile)\.json | runner\.(lock|log) | stop\.(pipe|taken) | reserve
        | log(\.\d+)? | events\.jsonl | record/(run|attempt-\d+/final)\.json | stacks/\d+
        | (profiles|tpu_logs|wandb)/.+
    ) | copied\.json | (.*/)?__pycache__/[^/]+\.pyc""",
    re.VERBOSE,
)

_POLL_SECONDS = 0.5


def is_podctl_file(name: str) -> bool:
    """Return whether podctl itself writes this path, which is relative to a run's folder or a bundle."""
    return bool(_PODCTL_FILE.fullmatch(name))


def deployed_files(folder: Path) -> set[str]:
    """Return the paths in `folder` that have not changed since podctl deployed them."""
    return worker_mirror(str(folder)).untouched()


def is_in_home(path: Path) -> bool:
    return Path.home().resolve() in (path.resolve(), *path.resolve().parents)


def is_on_own_disk(place: str, workers: int) -> bool:
    """Return whether a folder is lost with the pod. Outside the home, only a one-worker pod's can be."""
    if "://" in place:
        return False
    path = Path(place).expanduser().absolute()
    own_devices = os.stat("/").st_dev, Path.home().stat().st_dev
    return is_in_home(path) or (workers == 1 and disk.nearest_existing(path).stat().st_dev in own_devices)


class RunOnWorker:
    """A run's folder under `~/.podctl/runs`, whose name is NAME-ID."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name, _, self.id = folder.name.rpartition("-")
        attempts = (path for path in folder.glob("attempt-*/worker-*") if path.is_dir())
        self.attempts = sorted(attempts, key=lambda path: int(path.parent.name.partition("-")[2]))
        self._recipes = [recipe for path in self.attempts if (recipe := _read(path / RECIPE))]
        self._programs = [program for path in self.attempts if (program := _read(path / PROGRAM))]

    def refuse_later_version(self) -> None:
        """Call this before anything is deleted, since a later release may keep a run's files elsewhere."""
        for attempt in self.attempts:
            disk.read_versioned(attempt / "state.json", VERSION)

    @property
    def places(self) -> list[str]:
        """The run's folder in each storage that it has used, the latest last."""
        storages = [recipe["checkpoint"]["dir"] for recipe in self._recipes]
        storages += filter(None, (program["storage"] for program in self._programs))
        return [f"{storage}/{self.name}" for storage in storages]

    @property
    def exports(self) -> list[str]:
        return [recipe["export"] for recipe in self._recipes if isinstance(recipe.get("export"), str)]

    @property
    def runs_in_home(self) -> bool:
        """This is true of a user's program without `--code`, whose working folder is the home."""
        if self._programs:
            return any(program["runs_in_home"] for program in self._programs)
        return bool(self.attempts) and not self._recipes and not (self.folder / "code").exists()

    @property
    def began(self) -> float:
        """The time when the run's first attempt here started or, if that is unknown, was deployed."""
        with contextlib.suppress(OSError, KeyError, Refusal):
            state = disk.read_versioned(self.attempts[0] / "state.json", VERSION)
            return state["time"] - state["seconds"]
        return min(path.stat().st_mtime for path in (self.attempts[0], *self.attempts[0].iterdir()))

    def may_have_written_to_home(self) -> bool:
        """Return whether RECIPE and PROGRAM are still needed, to find outputs when the pod is deleted."""
        paths = [Path(place).expanduser() for place in (*self.places, *self.exports)]
        is_known_to_run_there = bool(self._programs) and self.runs_in_home
        return is_known_to_run_there or any(path.exists() and is_in_home(path) for path in paths)

    def deployed(self) -> set[str]:
        """Return the deployed code files that are unchanged, relative to the run's folder."""
        folders = self.folder.glob("code/*")
        return {f"code/{code.name}/{name}" for code in folders for name in deployed_files(code)}

    def written(self) -> Iterator[tuple[str, Path]]:
        """Yield the name in storage and the path of each file that the run wrote in its working folder."""
        deployed = self.deployed()
        for name in disk.files_below(self.folder):
            if name not in deployed and not is_podctl_file(name):
                yield re.sub(r"^code/worker-\d+/|(?<=\d/)worker-\d+/", "", name, count=1), self.folder / name


def runs_on_worker(only: str | None = None) -> list[RunOnWorker]:
    """Return every run, or the one whose folder is named `only`."""
    folders = sorted(disk.root().glob("runs/*-*"))
    return [RunOnWorker(folder) for folder in folders if folder.is_dir() and only in (None, folder.name)]


def written_in_home(run: RunOnWorker) -> Iterator[tuple[str, Path]]:
    """Yield the files written in the home between this run's start and that of the next run in the home.

    Hidden entries are left out, since they hold settings, caches and credentials.
    """
    if not run.runs_in_home:
        return
    began = run.began
    later = [other.began for other in runs_on_worker() if other.runs_in_home and other.began > began]
    # A file's time comes from a coarser clock than the runner's.
    start, end = began - 0.02, min(later, default=float("inf")) - 0.02
    for top in (path for path in Path.home().iterdir() if not path.name.startswith(".")):
        for name, path in files_at(top):
            with contextlib.suppress(FileNotFoundError):
                if start <= path.stat().st_mtime < end and not is_podctl_file(name):
                    yield name, path


def files_at(path: Path) -> Iterator[tuple[str, Path]]:
    """Yield a file, or a folder's files, with names relative to its parent. No link is followed."""
    if not path.is_symlink():
        if path.is_file():
            yield path.name, path
        yield from ((f"{path.name}/{name}", path / name) for name in disk.files_below(path))


def _read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def list_outputs(worker: int, workers: int, only: str | None = None) -> list[RunOutputs]:
    return [_uncopied_outputs(run, worker, workers) for run in runs_on_worker(only)]


def rescue(
    command: list[str],
    worker: int,
    workers: int,
    only: str | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> dict[str, str]:
    """Copy the outputs, and return each run's destination. `meanwhile` is called often, and may raise."""
    for local_run in runs_on_worker(only):
        local_run.refuse_later_version()
    runs = list_outputs(worker, workers, only)
    signatures = [{path: _signature(path) for path in run["files"].values()} for run in runs]
    answer = _run(command, json.dumps(runs), meanwhile)
    for run, copied in zip(runs, signatures):
        if copied:
            note = disk.root() / "runs" / f"{run['name']}-{run['id']}" / COPIED
            before = records.load(str(note)).get("digests", {})
            records.save(str(note), {"digests": {**before, **copied}})
    return json.loads(answer)


def _run(command: list[str], request: str, meanwhile: Callable[[], object]) -> str:
    """Run a command with `request` as its input, and return the last line of its output."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, errors="replace") as process:
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(process.communicate, request)
            try:
                while wait([ending], _POLL_SECONDS).not_done:
                    meanwhile()
            finally:
                process.kill()
        output, errors = (text.strip().rpartition("\n")[2] for text in ending.result())
    if process.returncode:
        raise Refusal(errors or f"The copy ended with status {process.returncode}.")
    return output


def _uncopied_outputs(run: RunOnWorker, worker: int, workers: int) -> RunOutputs:
    local_places = [place for place in run.places if is_on_own_disk(place, workers)]
    files = {}
    # Checkpoints keep their names, so that the run can be resumed from the copy.
    for folder in (Path(place).expanduser() for place in local_places):
        prefix = "" if workers == 1 else f"files/worker-{worker}/{folder.name}/"
        files.update({prefix + name: folder / name for name in disk.files_below(folder)})
    loose = [*run.written(), *written_in_home(run)]
    for export in run.exports:
        if is_on_own_disk(export, 1) and not any(export.startswith(f"{at}/") for at in run.places):
            loose += files_at(Path(export).expanduser())
    listed = set(files.values())
    files.update({f"files/worker-{worker}/{name}": path for name, path in loose if path not in listed})
    copied = records.load(str(run.folder / COPIED)).get("digests", {})
    return RunOutputs(
        name=run.name,
        id=run.id,
        places=[os.path.expanduser(place) for place in reversed(run.places) if place not in local_places],
        attempts=list(map(str, run.attempts)),
        files={
            name: str(path)
            for name, path in files.items()
            if copied.get(str(path)) != _signature(str(path)) and not is_secret_file(path)
        },
    )


def _signature(path: str) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError):
        return records.signature(os.stat(path))
    return None
