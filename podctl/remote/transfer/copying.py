"""`push` and `pull`: what their two paths mean, and how a pull leaves no part of a file behind."""

import functools
import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet, Outcomes
from podctl.remote.transfer.bundle import Bundle, Delivery, refusals_as
from podctl.remote.transfer.downloads import Downloads
from podctl.remote.transfer.ignore import Ignored
from podctl.remote.worker.files import tree
from podctl.remote.worker.files.secrets import is_dotenv, is_private_key
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import RequestError

Meters = Callable[[int, int, int], None]  # the worker, its bytes done, and its bytes in all


def list_folder(root: Path, ignored: Ignored | None) -> Iterable[tree.Entry]:
    with refusals_as(RequestError):
        yield from tree.walk(str(root), os.listdir(root), ignored)


def list_sent(root: Path, ignored: Ignored, private_keys: list[str]) -> Iterator[tree.Entry]:
    """What leaves this machine by default. The paths of the keys that stay are added to `private_keys`."""
    for entry in list_folder(root, ignored):
        if entry.kind == tree.FILE and not is_dotenv(entry.path) and is_private_key(f"{root}/{entry.path}"):
            private_keys.append(entry.path)
        else:
            yield entry


class Push:
    """Reads the source before any worker is touched."""

    def __init__(self, source: str, destination: str, *, everything: bool) -> None:
        self._source, self._destination = Path(source).expanduser(), destination
        if not destination:
            raise RequestError("The destination is empty.", hint="For the workers' home, write '~'.")
        # As cp and rsync both would, a folder goes under its own name into a destination that ends in /.
        self._goes_inside = destination.endswith("/") or posixpath.basename(destination) in ("~", ".", "..")
        self.ignored, self.private_keys = 0, list[str]()
        self._folder: Bundle | None = None
        self._listing = threading.Lock()
        self._file = functools.cache(lambda name: Bundle.of({name: self._source}))
        if self._source.is_dir():
            root = self._source.resolve()
            ignored = None if everything else Ignored(root)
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
    """`within` gives a worker's staged folder. With no `source`, all that was written there is taken."""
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
