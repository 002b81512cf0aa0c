"""Find what runs have left only on this worker's own disk, and have it copied to storage.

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
from ..system import disk
from . import records
from .mirror import mirror_of
from .secrets import is_secret_file

# Each attempt's folder has one of these, which says where the run writes.
RECIPE, PROGRAM = "recipe.json", "program.json"
COPIED = "copied.json"  # in a run's folder: the outputs that its storage already has

_PODCTLS_OWN = re.compile(
    r"""attempt-\d+/worker-\d+/(
        (state|recipe|program|stop|profile)\.json | runner\.(lock|log) | stop\.(pipe|taken) | reserve
        | log(\.\d+)? | events\.jsonl | record/(run|attempt-\d+/final)\.json | stacks/\d+
        | (profiles|tpu_logs|wandb)/.+
    ) | copied\.json | (.*/)?__pycache__/[^/]+\.pyc""",
    re.VERBOSE,
)

_SECONDS_BETWEEN_LOOKS = 0.5


def is_podctls_own(name: str) -> bool:
    """`name` is a path within a run's folder or a bundle."""
    return bool(_PODCTLS_OWN.fullmatch(name))


def staged_files(folder: Path) -> set[str]:
    """The paths in `folder` that are still as podctl sent them."""
    return mirror_of(str(folder)).untouched()


def is_in_home(path: Path) -> bool:
    return Path.home().resolve() in (path.resolve(), *path.resolve().parents)


def is_on_own_disk(place: str, workers: int) -> bool:
    """Whether a folder goes when the pod does. One that several workers share is taken to outlive them."""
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
        self._recipes = [each for each in (_read(path / RECIPE) for path in self.attempts) if each]
        self._programs = [each for each in (_read(path / PROGRAM) for path in self.attempts) if each]

    @property
    def places(self) -> list[str]:
        """Its folder in each storage that it has had, the latest last."""
        storages = [each["checkpoint"]["dir"] for each in self._recipes]
        storages += filter(None, (each["storage"] for each in self._programs))
        return [f"{storage}/{self.name}" for storage in storages]

    @property
    def exports(self) -> list[str]:
        return [each["export"] for each in self._recipes if isinstance(each.get("export"), str)]

    @property
    def runs_in_home(self) -> bool:
        """A program without `--code` does."""
        if self._programs:
            return any(each["runs_in_home"] for each in self._programs)
        return bool(self.attempts) and not self._recipes and not (self.folder / "code").exists()

    @property
    def began(self) -> float:
        """When its first attempt here started or, if that is no longer known, when it was staged."""
        state = _read(self.attempts[0] / "state.json")
        if "seconds" in state:
            return state["time"] - state["seconds"]
        return min(path.stat().st_mtime for path in (self.attempts[0], *self.attempts[0].iterdir()))

    def may_have_written_to_home(self) -> bool:
        """If so, the files that say where are still needed when the pod is deleted."""
        paths = [Path(place).expanduser() for place in (*self.places, *self.exports)]
        is_known_to_run_there = bool(self._programs) and self.runs_in_home
        return is_known_to_run_there or any(path.exists() and is_in_home(path) for path in paths)

    def staged(self) -> set[str]:
        """Its code, as far as that is unchanged, by the paths within its folder."""
        folders = self.folder.glob("code/*")
        return {f"code/{code.name}/{name}" for code in folders for name in staged_files(code)}

    def written(self) -> Iterator[tuple[str, Path]]:
        """Each file that its program or the recipe's code wrote in its working folder, with a name for it."""
        staged = self.staged()
        for name in disk.files_below(self.folder):
            if name not in staged and not is_podctls_own(name):
                yield re.sub(r"^code/worker-\d+/|(?<=\d/)worker-\d+/", "", name, count=1), self.folder / name


def runs_on_worker() -> list[RunOnWorker]:
    return [RunOnWorker(folder) for folder in sorted(disk.root().glob("runs/*-*")) if folder.is_dir()]


def written_in_home(run: RunOnWorker) -> Iterator[tuple[str, Path]]:
    """For a program that ran in the home: the files written there from its start until the next such run's.

    Hidden entries are left out, since they hold settings, caches and credentials.
    """
    if not run.runs_in_home:
        return
    began = run.began
    later = [each.began for each in runs_on_worker() if each.runs_in_home and each.began > began]
    # A file's time comes from a coarser clock than the runner's.
    start, end = began - 0.02, min(later, default=float("inf")) - 0.02
    for top in (path for path in Path.home().iterdir() if not path.name.startswith(".")):
        for name, path in files_at(top):
            with contextlib.suppress(FileNotFoundError):
                if start <= path.stat().st_mtime < end and not is_podctls_own(name):
                    yield name, path


def files_at(path: Path) -> Iterator[tuple[str, Path]]:
    """A file, or all in a folder, under names that start with its own. No link is followed."""
    if not path.is_symlink():
        if path.is_file():
            yield path.name, path
        yield from ((f"{path.name}/{name}", path / name) for name in disk.files_below(path))


def _read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def list_outputs(worker: int, workers: int, only: str | None = None) -> list[RunOutputs]:
    """For every run, or the one whose folder has this name. Files that were copied before are left out."""
    runs = [run for run in runs_on_worker() if only in (None, run.folder.name)]
    return [_outputs_of(run, worker, workers) for run in runs]


def rescue(
    command: list[str],
    worker: int,
    workers: int,
    only: str | None = None,
    meanwhile: Callable[[], object] = bool,
) -> dict[str, str]:
    """Returns where each run's files went, if it had any. `meanwhile` is called often, and may raise."""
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
    """Returns the last line of its output."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, errors="replace") as process:
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(process.communicate, request)
            try:
                while wait([ending], _SECONDS_BETWEEN_LOOKS).not_done:
                    meanwhile()
            finally:
                process.kill()
        output, errors = (text.strip().rpartition("\n")[2] for text in ending.result())
    if process.returncode:
        raise Refusal(errors or f"The copy ended with status {process.returncode}.")
    return output


def _outputs_of(run: RunOnWorker, worker: int, workers: int) -> RunOutputs:
    own_places = [place for place in run.places if is_on_own_disk(place, workers)]
    files = {}
    # Its checkpoints keep their names, so that the copy can be resumed.
    for folder in (Path(place).expanduser() for place in own_places):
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
        places=[os.path.expanduser(place) for place in reversed(run.places) if place not in own_places],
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
