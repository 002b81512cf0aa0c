"""The receiving side of a transfer: make a folder hold a tree, asking only for content that is not here.

`push` and deploying run this on the workers, and `pull` runs it on the control node. So it trusts no entry,
and never writes through a link. Files that the tree does not name are left alone.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import threading
from typing import Any, Iterable, Iterator, Sequence

from ..protocol.errors import Refusal
from . import records, tree
from .tree import FILE, FOLDER, LINK, Entry

_RECORDS_SEARCHED = 8
_RECORDS_KEPT = 1000


def draft_name() -> str:
    return f".podctl-{os.urandom(8).hex()}"


class WrongContent(Refusal):
    """A file's content does not match its digest. `Mirror.receive` then expects it again from its start."""


class Mirror:
    """Receives one tree. Call `plan`, then `receive` until all content has arrived, then `finish`."""

    def __init__(self, folder: str, record_folder: str, temporary: str | None = None) -> None:
        self.folder, self._records = os.path.abspath(os.path.expanduser(folder)), record_folder
        self._record = records.path_of(self.folder, record_folder)
        older_name = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:16]  # the first release's name
        self._old_record = records.load(self._record) or records.load(f"{record_folder}/{older_name}.json")
        self._new_entries: dict[str, list[Any]] = {}
        self._temporary = temporary or draft_name()
        self._latest_draft: str | None = None
        self._drafting, self._is_abandoned = threading.Lock(), False
        self._name = ""
        self._entries: list[Entry] = []
        self._expected: list[Entry] = []  # in reverse order of arrival
        self._copies: list[tuple[Entry, Entry]] = []
        self._writing: _Draft | None = None
        self._changed = 0
        self._keeps_changes = False
        self.kept: list[str] = []  # the paths that differ from the tree's, and stay as they are
        self.bytes_needed, self._bytes_kept = 0, 0
        self._complete: dict[str, Entry] = {}  # by digest
        self._arrival = threading.Condition()

    @property
    def expected(self) -> list[tuple[str, int]]:
        """Return the digests and sizes of the files that are not complete yet, in order."""
        return [(entry.content, entry.size) for entry in reversed(self._expected)]

    @property
    def received(self) -> int:
        return self._bytes_kept + (self._writing.size if self._writing else 0)

    def untouched(self) -> set[str]:
        """Return the paths that the last transfer wrote and that have not changed since."""
        return {
            path
            for path, (signature, _) in self._old_record.get("entries", {}).items()
            if (info := _lstat(f"{self.folder}/{path}")) and records.signature(info) == signature
        }

    def plan(self, name: str, entries: Sequence[Sequence[Any]], *, keeps_changes: bool = False) -> list[int]:
        """Return the indices of the entries whose content is needed. `receive` expects it in this order.

        With `keeps_changes`, only what an earlier transfer put here is replaced, and only if it is unchanged.
        """
        listed = _checked(entries)
        self._keeps_changes = keeps_changes
        chosen = self._without_changed(listed) if keeps_changes else dict(enumerate(listed))
        self._entries = list(chosen.values())
        self._name = name if len(chosen) == len(listed) else ""
        if not os.path.isdir(self.folder) and os.path.lexists(self.folder):
            raise Refusal(f"{self.folder} is not a folder.", "Remove it, or name another destination.")
        os.makedirs(self.folder, exist_ok=True)
        lacking = []
        for index, entry in chosen.items():
            if entry.kind == FOLDER:
                self._make_folder(entry)
            elif entry.kind == FILE and not self._is_up_to_date(entry):
                lacking.append(index)
        nearby = self._known_content() if lacking else {}
        needed: dict[str, int] = {}
        for index in lacking:
            entry = listed[index]
            if entry.content in needed:
                self._copies.append((listed[needed[entry.content]], entry))
            elif not (entry.content in nearby and self._copy(nearby[entry.content], entry)):
                needed[entry.content] = index
        self._expected = [listed[index] for index in reversed(list(needed.values()))]
        self.bytes_needed = sum(entry.size for entry in self._expected)
        return list(needed.values())

    def receive(self, content: bytes) -> None:
        rest = memoryview(content)
        with self._arrival:
            while self._expected and (rest or not self._expected[-1].size):
                entry = self._expected[-1]
                draft = self._writing = self._writing or self._draft(entry)
                rest = rest[draft.write(rest[: entry.size - draft.size]) :]
                if draft.size == entry.size:
                    self._writing = None
                    if not self._commit(draft, entry):
                        raise _changed_meanwhile(entry)
                    self._bytes_kept += self._expected.pop().size
            self._arrival.notify_all()

    def read(self, digest: str, offset: int, seconds: float) -> bytes:
        """Read part of a file for another thread. Return no bytes if none arrive within `seconds`."""
        with self._arrival:
            place = self._arrival.wait_for(lambda: self._find_content(digest, offset), seconds)
            if not place:
                return b""
            path, size = place
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)  # before a rename
        try:
            length = min(size - offset, tree.MESSAGE_BYTES)
            # If the file shrank, the receiver's digest check fails.
            return os.pread(descriptor, length, offset).ljust(length, b"\0")
        finally:
            os.close(descriptor)

    def finish(self) -> int:
        self.receive(b"")  # Empty files need no message.
        if self._expected:
            raise _changed_meanwhile(self._expected[-1])
        for original, entry in self._copies:
            if not self._copy(self._path(original), entry):
                raise _changed_meanwhile(entry)
        # Make links last and deepest first, so that no entry is ever written through one.
        for entry in sorted(self._entries, key=lambda entry: -entry.path.count("/")):
            if entry.kind == LINK:
                self._make_link(entry)
            elif entry.kind == FOLDER:
                info = os.lstat(self._path(entry))
                if stat.S_ISDIR(info.st_mode) and info.st_mode & 0o777 != entry.mode:
                    os.chmod(self._path(entry), info.st_mode & 0o7000 | entry.mode)
                self._record_entry(entry)
        self._save_record(self._name)
        self._keeps_changes = False
        return self._changed

    def close(self) -> None:
        """Discard any half-written file."""
        if self._writing:
            self._writing.discard()
            self._writing = None
        if self._keeps_changes:  # Record the files that did arrive, or they would count as the program's.
            self._save_record("")
            self._keeps_changes = False

    def abandon(self) -> None:
        """Remove the half-written file and refuse new ones. Another thread may call this."""
        with self._drafting:
            self._is_abandoned = True
        if self._latest_draft:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._latest_draft)

    @contextlib.contextmanager
    def _path_for_draft(self, entry: Entry) -> Iterator[str]:
        with self._drafting:
            if self._is_abandoned:
                raise Refusal("it was interrupted.")
            self._latest_draft = f"{self._path(entry).rpartition('/')[0]}/{self._temporary}"
            yield self._latest_draft

    def _save_record(self, name: str) -> None:
        earlier = self._old_record.get("entries", {}) if self._keeps_changes else {}
        entries = {**earlier, **self._new_entries}
        records.save(self._record, {"folder": self.folder, "name": name, "entries": entries})

    def _without_changed(self, listed: list[Entry]) -> dict[int, Entry]:
        """Return, by index, the entries that would not replace anything that another program wrote here."""
        chosen, skipped = {}, set()
        for index, entry in enumerate(listed):
            if entry.path.rpartition("/")[0] in skipped:
                skipped.add(entry.path)
            elif self._is_changed(entry):
                skipped.add(entry.path)
                if self._content_at(entry) != entry.content:
                    self.kept.append(entry.path)
            else:
                chosen[index] = entry
        return chosen

    def _is_changed(self, entry: Entry) -> bool:
        info = _lstat(self._path(entry))
        if info is None or stat.S_ISDIR(info.st_mode):
            return info is not None and entry.kind != FOLDER
        seen, content = self._old_record.get("entries", {}).get(entry.path, (None, None))
        # Without a record, a file is safe to replace only if it equals the tree's.
        expected = content if self._old_record else entry.content
        return seen != records.signature(info) and (not expected or self._content_at(entry) != expected)

    def _content_at(self, entry: Entry) -> str | None:
        path = self._path(entry)
        if os.path.islink(path):
            return os.readlink(path)
        with contextlib.suppress(OSError):
            return tree.digest(path, os.path.getsize(path)) if os.path.isfile(path) else None
        return None

    def _path(self, entry: Entry) -> str:
        return f"{self.folder}/{entry.path}"

    def _find_content(self, digest: str, offset: int) -> tuple[str, int] | None:
        """Return the path and current size of a file that has this content beyond `offset`."""
        if entry := self._complete.get(digest):
            return self._path(entry), entry.size
        draft = self._writing
        if draft and self._expected and self._expected[-1].content == digest and draft.size > offset:
            return draft.path, draft.size
        return None

    def _record_entry(self, entry: Entry) -> None:
        if entry.kind == FILE:
            self._complete[entry.content] = entry
        content = entry.content if entry.kind == FILE else ""
        self._new_entries[entry.path] = [records.signature(os.lstat(self._path(entry))), content]

    def _make_folder(self, entry: Entry) -> None:
        path, info = self._path(entry), _lstat(self._path(entry))
        if info is None or not stat.S_ISDIR(info.st_mode):
            # A worker with the same home may be doing the same.
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                if info:
                    os.unlink(path)
            os.makedirs(path, entry.mode | 0o700, exist_ok=True)
        elif info.st_mode & 0o700 != 0o700:
            os.chmod(path, stat.S_IMODE(info.st_mode) | 0o700)  # until `finish`

    def _is_up_to_date(self, entry: Entry) -> bool:
        path, info = self._path(entry), _lstat(self._path(entry))
        if info is None or not stat.S_ISREG(info.st_mode) or info.st_size != entry.size:
            return False
        seen, content = self._old_record.get("entries", {}).get(entry.path, (None, None))
        with contextlib.suppress(PermissionError):
            if seen != records.signature(info):
                content = tree.digest(path, entry.size)
            if content == entry.content:
                if info.st_mode & 0o777 != entry.mode:
                    os.chmod(path, entry.mode)
                    self._changed += 1
                self._record_entry(entry)
                return True
        return False

    def _known_content(self) -> dict[str, str]:
        """Map digests to the paths where recent transfers put them, so that they can be copied locally."""
        try:
            paths = sorted((entry.path for entry in os.scandir(self._records)), key=os.path.getmtime)
            for path in paths[:-_RECORDS_KEPT]:
                os.unlink(path)
        except OSError:
            paths = []
        others = [records.load(path) for path in paths[-_RECORDS_SEARCHED:] if path != self._record]
        return {
            content: f"{record['folder']}/{path}"
            for record in (*others, self._old_record)
            if "folder" in record
            for path, (_, content) in record.get("entries", {}).items()
        }

    def _copy(self, source: str, entry: Entry) -> bool:
        info = _lstat(source)
        if not (info and stat.S_ISREG(info.st_mode) and os.access(source, os.R_OK)):
            return False
        draft = self._writing = self._draft(entry)
        with contextlib.suppress(FileNotFoundError):
            for chunk in tree.read_chunks(source, entry.size):
                draft.write(chunk)
        self._writing = None
        return self._commit(draft, entry)

    def _draft(self, entry: Entry) -> _Draft:
        with self._path_for_draft(entry) as path:
            return _Draft(path)

    def _commit(self, draft: _Draft, entry: Entry) -> bool:
        if draft.digest.hexdigest() != entry.content:
            draft.discard()
            return False
        draft.close(entry)
        self._put_in_place(draft.path, entry)
        return True

    def _make_link(self, entry: Entry) -> None:
        path = self._path(entry)
        if os.path.islink(path) and os.readlink(path) == entry.content:
            self._record_entry(entry)
        else:
            with self._path_for_draft(entry) as temporary:
                os.symlink(entry.content, temporary)
            self._put_in_place(temporary, entry)

    def _put_in_place(self, temporary: str, entry: Entry) -> None:
        path = self._path(entry)
        try:
            try:
                os.replace(temporary, path)
            except IsADirectoryError:
                os.rmdir(path)
                os.replace(temporary, path)
        except OSError as error:
            os.unlink(temporary)
            raise Refusal(
                f"cannot put a {entry.kind} at {path}: {error.strerror}.", "Move away what is there."
            ) from None
        self._changed += 1
        self._record_entry(entry)


def worker_mirror(folder: str) -> Mirror:
    return Mirror(folder, os.path.expanduser(records.ON_WORKERS))


class _Draft:
    """A file that is being written under a temporary name, beside its final path."""

    def __init__(self, path: str) -> None:
        self.path, self.size, self.digest = path, 0, hashlib.sha256()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, content: bytes | memoryview) -> int:
        written = 0
        while written < len(content):
            written += os.write(self._descriptor, content[written:])
        self.digest.update(content)
        self.size += written
        return written

    def close(self, entry: Entry) -> None:
        with contextlib.suppress(PermissionError):  # A mounted bucket has no modes or times.
            os.fchmod(self._descriptor, entry.mode)
            os.utime(self._descriptor, ns=(entry.modified, entry.modified))
        os.close(self._descriptor)

    def discard(self) -> None:
        os.close(self._descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


def _checked(listed: Iterable[Sequence[Any]]) -> list[Entry]:
    entries, kinds = [], {"": FOLDER}
    for fields in listed:
        entry = Entry(*fields)
        parent, slash, name = entry.path.rpartition("/")
        is_inside = kinds.get(parent) == FOLDER and bool(parent or not slash) and name not in ("", ".", "..")
        if not is_inside or entry.path in kinds or "\0" in name or entry.mode & ~0o777 or entry.size < 0:
            raise Refusal(f"the list of files is not valid at {entry.path!r}.")
        kinds[entry.path] = entry.kind
        entries.append(entry)
    return entries


def _changed_meanwhile(entry: Entry) -> WrongContent:
    return WrongContent(
        f"{entry.path} changed while it was being copied.", "Try again once nothing is rewriting it."
    )
