"""Copy trees from workers to this machine, and leave no part of a file behind."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from podctl.home import exclusively, home
from podctl.remote.agents.agent import Agent
from podctl.remote.transfer.bundle import Delivery, refusals_as
from podctl.remote.transfer.chain import Meter
from podctl.remote.worker.files import tree
from podctl.remote.worker.files.mirror import Mirror, draft_name
from podctl.remote.worker.files.tree import MESSAGE_BYTES, Entry
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import WorkError


class Downloads:
    """Into a folder for each worker. Ctrl-C does not unwind their threads, so this clears up for them."""

    def __init__(self, destination: Path) -> None:
        self._destination, self._draft_name = destination, draft_name()
        self._mirrors: list[Mirror] = []
        self._opening, self._is_over = threading.Lock(), False

    def __enter__(self) -> Self:
        """A marker, locked while this process lives, tells the next one what a killed one was writing."""
        markers = home() / "downloads"
        with exclusively(markers / "lock"):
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
        """What the agent has just offered."""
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
