"""`push` and `pull`. An interrupted pull leaves no partial file behind."""

import contextlib
import fcntl
import functools
import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from podctl.home import file_lock, home
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet, Outcomes
from podctl.remote.transfer.bundle import Bundle, Delivery, refusals_as
from podctl.remote.transfer.chain import Meter
from podctl.remote.transfer.ignore import IgnoreRules
from podctl.remote.worker.files import tree
from podctl.remote.worker.files.mirror import Mirror, draft_name
from podctl.remote.worker.files.secrets import is_dotenv, is_private_key
from podctl.remote.worker.files.tree import MESSAGE_BYTES, Entry
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import RequestError, WorkError

Meters = Callable[[int, int, int], None]  # takes the worker, its bytes done and its total


def list_folder(root: Path, ignored: IgnoreRules | None) -> Iterable[tree.Entry]:
    with refusals_as(RequestError):
        yield from tree.walk(str(root), os.listdir(root), ignored)


def list_sent(root: Path, ignored: IgnoreRules, private_keys: list[str]) -> Iterator[tree.Entry]:
    """Yield the entries that are sent by default. Private keys are skipped, and added to `private_keys`."""
    for entry in list_folder(root, ignored):
        if entry.kind == tree.FILE and not is_dotenv(entry.path) and is_private_key(f"{root}/{entry.path}"):
            private_keys.append(entry.path)
        else:
            yield entry


class Push:
    """One `podctl push`. It reads the source before it touches any worker."""

    def __init__(self, source: str, destination: str, *, everything: bool) -> None:
        self._source, self._destination = Path(source).expanduser(), destination
        if not destination:
            raise RequestError("The destination is empty.", hint="For the workers' home, write '~'.")
        # As cp and rsync both would, a folder goes under its own name into a destination that ends in /.
        self._goes_inside = destination.endswith("/") or posixpath.basename(destination) in ("~", ".", "..")
        self.ignored = 0
        self.private_keys: list[str] = []
        self._folder: Bundle | None = None
        self._listing = threading.Lock()
        self._file = functools.cache(lambda name: Bundle.of({name: self._source}))
        if self._source.is_dir():
            root = self._source.resolve()
            ignored = None if everything else IgnoreRules(root)
            entries = list_sent(root, ignored, self.private_keys) if ignored else list_folder(root, None)
            self._folder = Bundle(list(entries), lambda path: f"{root}/{path}")
            self.ignored = len(ignored.left_out) if ignored else 0
            if self._goes_inside and os.path.basename(source) not in ("", ".", ".."):
                self._destination = posixpath.join(destination, os.path.basename(source))
        elif not self._source.is_file():
            raise RequestError(f"There is no file or folder {source}.")

    @property
    def files(self) -> int:
        return sum(entry.kind != tree.FOLDER for entry in self._folder.entries) if self._folder else 1

    def to(self, fleet: Fleet, only: Iterable[int], meters: Meters) -> Outcomes[Delivery]:
        def push(agent: Agent) -> Delivery:
            folder, bundle = self._destination, self._folder
            if bundle is None:
                name = self._source.name
                if not (self._goes_inside or agent.call(calls.is_folder, path=folder)):
                    folder, name = posixpath.split(folder)
                with self._listing:
                    bundle = self._file(name)
            return bundle.deliver(agent, folder or ".", functools.partial(meters, agent.worker.index))

        return fleet.each(push, only)


def pull(
    fleet: Fleet,
    only: Iterable[int],
    source: str | None,
    destination: Path,
    meters: Meters,
    within: Callable[[int], str] | None = None,
) -> Outcomes[Delivery]:
    """`within` gives a worker's code folder. Without `source`, pull every file that a run wrote there."""
    if destination.exists() and not destination.is_dir():
        raise RequestError(
            f"{destination} is not a folder.", hint="pull makes a folder for each worker in it."
        )

    def pull_one(agent: Agent) -> Delivery:
        folder = within(agent.worker.index) if within else ""
        if source is None:
            entries = agent.call(calls.offer_written, folder=folder)
        else:
            entries = agent.call(calls.offer_files, pattern=posixpath.join(folder, source))
        return downloads.fetch(agent, entries, functools.partial(meters, agent.worker.index))

    with Downloads(destination) as downloads:
        return fleet.each(pull_one, only)


class Downloads:
    """Downloads into one folder per worker, and cleans up after their threads, which Ctrl-C does not end."""

    def __init__(self, destination: Path) -> None:
        self._destination, self._draft_name = destination, draft_name()
        self._mirrors: list[Mirror] = []
        self._opening, self._is_over = threading.Lock(), False

    def __enter__(self) -> Self:
        """Lock a marker file that names the destination. A later pull uses it to clean up after a kill."""
        markers = home() / "downloads"
        with file_lock(markers / "lock"):
            for marker in markers.glob(".podctl-*"):
                _clear_if_abandoned(marker)
            self._marker = (markers / self._draft_name).open("wb", buffering=0)
            fcntl.flock(self._marker, fcntl.LOCK_EX)
        self._marker.write(os.fsencode(os.path.abspath(self._destination)))
        return self

    def __exit__(self, *_: object) -> None:
        with self._opening:
            self._is_over = True
        for mirror in self._mirrors:
            mirror.abandon()
        Path(self._marker.name).unlink(missing_ok=True)
        self._marker.close()

    def fetch(self, agent: Agent, entries: Sequence[Sequence[Any]], meter: Meter) -> Delivery:
        """`entries` must be the ones that the agent has just offered."""
        folder = self._destination / f"worker-{agent.worker.index}"
        if folder.is_symlink():
            raise WorkError(f"{folder} is a link, and pull writes through none.", hint="Remove it.")
        mirror = Mirror(os.path.abspath(folder), str(home() / "mirrors"), self._draft_name)
        with self._opening:
            if self._is_over:
                raise WorkError("it was interrupted.")
            self._mirrors.append(mirror)
        with contextlib.closing(mirror), refusals_as(WorkError):
            try:
                needed = mirror.plan("", entries)
                total = sum(Entry(*entries[index]).size for index in needed)
                agent.call(calls.select_files, indices=needed)
                for start in range(0, total, MESSAGE_BYTES):
                    meter(start, total)
                    mirror.receive(tree.unpack(agent.call(calls.send_chunk, start=start)))
                meter(total, total)
                return Delivery(mirror.folder, len(needed), mirror.finish(), total)
            except OSError as error:
                raise WorkError(
                    f"on this machine: {error}.", hint="Check the space and permissions here."
                ) from None


def _clear_if_abandoned(marker: Path) -> None:
    with contextlib.suppress(OSError), marker.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if destination := os.fsdecode(file.read()):
            for draft in list(Path(destination).glob(f"worker-*/**/{marker.name}")):
                draft.unlink()
        marker.unlink()
