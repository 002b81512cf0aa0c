"""Copy trees of files to workers. Content that a worker already has is not sent again."""

import contextlib
import functools
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from podctl.home import home
from podctl.remote.agents.agent import Agent
from podctl.remote.transfer.chain import Chain, Meter
from podctl.remote.worker.files import tree
from podctl.remote.worker.files.tree import FILE, FOLDER, MESSAGE_BYTES, Entry
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.errors import Refusal
from trainer.spec.errors import RequestError, UserError, WorkError

_MESSAGES_KEPT = 48


@dataclass(frozen=True)
class Delivery:
    folder: str
    files_sent: int
    files_changed: int = 0
    bytes_sent: int = 0
    kept: Sequence[str] = ()  # files that the program changed on the worker, which were not replaced


class Bundle:
    """A tree on this machine, ready to go to any number of workers."""

    def __init__(self, entries: Iterable[Entry], locate: Callable[[str], str]) -> None:
        with refusals_as(RequestError):
            self.entries = tree.with_digests(entries, locate, str(home() / "digests.json"))
        self._locate = locate
        self._chain = Chain()
        self._packing = threading.Lock()
        # Workers mostly lack the same files, and go through them together.
        self._stream = functools.cache(self._stream_of)
        self._message = functools.lru_cache(_MESSAGES_KEPT)(tree.Stream.message)

    @classmethod
    def of(cls, files: Mapping[str, Path]) -> "Bundle":
        """Bundle single files, given by their paths within the bundle. Links are followed."""
        folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
        entries = [Entry(folder, FOLDER, 0o755) for folder in sorted(folders)]
        for name, path in sorted(files.items()):
            try:
                entries.append(tree.file_entry(name, path.stat()))
            except OSError as error:
                raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
        return cls(entries, lambda name: str(files.get(name, "")))

    @functools.cached_property
    def name(self) -> str:
        """Return a hash of the contents and modes. Modification times do not affect it."""
        facts = [(entry.path, entry.kind, entry.mode, entry.content) for entry in self.entries]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        return {entry.path: entry.content for entry in self.entries if entry.kind == FILE}

    @functools.cached_property
    def sources(self) -> dict[str, Path]:
        return {digest: Path(self._locate(path)) for path, digest in self.digests.items()}

    @functools.cached_property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def files_below(self, folder: str) -> dict[str, Path]:
        """Return the local path of each entry below `folder` in the bundle."""
        chosen = (entry for entry in self.entries if entry.path.startswith(f"{folder}/"))
        return {
            entry.path: Path(os.path.realpath(source) if entry.kind == FILE else source)
            for entry in chosen
            if (source := self._locate(entry.path))
        }

    def check_unchanged(self) -> None:
        """Raise if a file has been written since it was listed."""
        for entry in self.entries:
            if entry.kind == FILE:
                now = os.stat(path := self._locate(entry.path))
                if (now.st_size, now.st_mtime_ns) != (entry.size, entry.modified):
                    raise WorkError(f"{path} changed while it was being copied.", hint="Try again.")

    def deliver(self, agent: Agent, folder: str, meter: Meter, *, keeps_changes: bool = False) -> Delivery:
        """`folder` may start with `~`. A relative path starts at the worker's home."""
        mirror = agent.call(calls.check_mirror, folder=folder, name=self.name)
        if mirror["is_current"]:
            return Delivery(mirror["folder"], 0)
        with self._packing:
            listing = self._listing
        needed = tuple(
            agent.call(
                calls.plan_mirror, folder=folder, name=self.name, keeps_changes=keeps_changes, payload=listing
            )
        )
        with self._packing:
            stream = self._stream(needed)
        with self._chain.join(agent, stream.size) as member:
            for start in range(member.fetch(meter), stream.size, MESSAGE_BYTES):
                member.serve_if_followed()
                meter(start, stream.size)
                with self._packing, refusals_as(WorkError):
                    message = self._message(stream, start)
                agent.call(calls.receive_chunk, payload=message)
            meter(stream.size, stream.size)
            changed = agent.call(calls.finish_mirror)
        kept = agent.call(calls.kept_by_mirror) if keeps_changes else ()
        return Delivery(mirror["folder"], len(needed), changed, stream.size, kept)

    @functools.cached_property
    def _listing(self) -> bytes:
        return zlib.compress(json.dumps(self.entries).encode(), 1)

    def _stream_of(self, indices: tuple[int, ...]) -> tree.Stream:
        chosen = (self.entries[index] for index in indices)
        return tree.Stream([(self._locate(entry.path), entry.size) for entry in chosen])


def send_bundle(
    agent: Agent, bundle: Bundle, report: Callable[[str], None], folder: str | None = None
) -> Delivery:
    """Send a bundle to a folder that is named after its hash, or else to a program's `folder`.

    In a program's folder, it replaces nothing that the program has written or changed.
    """

    def meter(done: int, total: int) -> None:
        report(f"sending files: {done / 2**20:.1f} of {total / 2**20:.1f} MiB")

    return bundle.deliver(
        agent, folder or f"~/.podctl/bundles/{bundle.name}", meter, keeps_changes=bool(folder)
    )


@contextlib.contextmanager
def refusals_as(kind: type[UserError]) -> Iterator[None]:
    """Convert the errors of worker-side code that runs on this machine."""
    try:
        yield
    except Refusal as refusal:
        raise kind(refusal.message, hint=refusal.hint) from None
