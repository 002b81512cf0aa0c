"""Write an export's folder, on a disk or in a bucket. An interrupted export keeps its finished shards."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import fsspec

from trainer.spec.errors import RequestError, UserError, WorkError, first_few, is_disk_full, summary
from trainer.spec.stored import atomic_file, parse_versioned

VERSION = 1
MARKER = "podctl-export.json"
_DRAFT_PREFIX = ".podctl-draft-"
_UPLOAD_BYTES = 4 << 20


class ExportFolder:
    """The file `MARKER` holds the `plan` until all is written, and so marks the folder's files as ours."""

    def __init__(
        self, place: str, plan: dict[str, Any], shard_sizes: Mapping[str, int], small: Mapping[str, bytes]
    ) -> None:
        self._place, self._shard_sizes, self._small = place, shard_sizes, small
        self._plan = {"version": VERSION, **plan}
        self._is_local = "://" not in place
        if not (self._is_local or place.startswith("gs://")):
            raise RequestError(f"Cannot export to {place}.", hint="Name a folder, on a disk or in gs://.")
        self._files = fsspec.filesystem("file" if self._is_local else "gs")
        self._root = os.path.abspath(place) if self._is_local else place.removeprefix("gs://")
        self.finished: set[str] = set()

    def __enter__(self) -> Self:
        with self._explaining():
            sizes = self._list()
            marker = self._files.cat_file(self._path(MARKER)) if MARKER in sizes else None
            subject = f"The unfinished export in {self._place}"
            plan = parse_versioned(marker, VERSION, subject, error=RequestError)
            drafts = {name for name in sizes if name.startswith(_DRAFT_PREFIX)}
            if existing := sizes.keys() - drafts - {MARKER}:
                self._check_is_ours(existing, plan)
            self._remove(*drafts)
            self.finished = {name for name, size in self._shard_sizes.items() if sizes.get(name) == size}
        if not existing:
            self._write(MARKER, json.dumps(self._plan, indent=2).encode())
        return self

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if error and not self.finished:
            self.discard()

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Callable[[bytes], Any]]:
        """Write a file atomically."""
        with self._explaining(), (self._on_disk if self._is_local else self._in_bucket)(name) as file:
            yield file.write
        if name in self._shard_sizes:
            self.finished.add(name)

    def finish(self) -> None:
        for name, content in self._small.items():
            self._write(name, content)
        with self._explaining():
            self._remove(MARKER)

    def discard(self) -> None:
        with contextlib.suppress(Exception):  # The error that led here is the one to report.
            self._remove(*self._list().keys() & {*self._shard_sizes, *self._small})
            self._remove(MARKER)

    def _check_is_ours(self, existing: set[str], plan: dict[str, Any]) -> None:
        if plan and plan != self._plan:
            changed = [f"{key} {plan.get(key)}" for key in self._plan if plan.get(key) != self._plan[key]]
            what = "an earlier state of this model" if changed[0].startswith("digest") else changed[0]
            raise RequestError(
                f"{self._place} is not empty: it holds another unfinished export ({what:.300}).",
                hint="Name a new folder, or finish that one with the same model, --step, --dtype and "
                "--shard-size.",
            )
        if foreign := existing - ({*self._shard_sizes, *self._small} if plan else set()):
            raise RequestError(
                f"{self._place} is not empty: it holds {first_few(sorted(foreign), most=1)}.",
                hint="Nothing there was changed. Name a new folder.",
            )

    def _list(self) -> dict[str, int]:
        try:
            entries = self._files.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        if self._files.isfile(self._root) and not self._files.isdir(self._root):
            raise RequestError(f"{self._place} is a file.", hint="Name a new folder.")
        # The Cloud console represents a folder by an empty object with the folder's name.
        inner = (entry for entry in entries if entry["name"].rstrip("/") != self._root.rstrip("/"))
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in inner}

    def _write(self, name: str, content: bytes) -> None:
        with self.writing(name) as write:
            write(content)

    def _remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _on_disk(self, name: str) -> Iterator[Any]:
        draft_file = atomic_file(Path(self._path(name)), prefix=_DRAFT_PREFIX, is_durable=True)
        with draft_file as draft, draft.open("wb") as file:
            yield file

    @contextlib.contextmanager
    def _in_bucket(self, name: str) -> Iterator[Any]:
        file = self._files.open(self._path(name), "wb", block_size=_UPLOAD_BYTES)
        try:
            yield file
        except BaseException:
            file.closed = True  # Closing it would make an object of the part that was sent.
            raise
        file.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each storage back end has errors of its own.
            if self._is_local and not isinstance(error, OSError):
                raise
            shards = f"{len(self.finished)} of {len(self._shard_sizes)} shards are written"
            if is_disk_full(error):
                raise WorkError(
                    f"The disk of {self._place} is full. {shards}.",
                    hint=f"The export takes {sum(self._shard_sizes.values()) / 2**20:,.1f} MiB in all. Free "
                    "some space, and the same command goes on from there.",
                ) from None
            raise WorkError(
                f"Cannot write to {self._place}: {summary(error).rstrip('.')}. {shards}.",
                hint="Check the name, the permissions and the network. The same command goes on from there.",
            ) from None
