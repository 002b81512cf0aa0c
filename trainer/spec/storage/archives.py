"""Pack and unpack a stored bundle, which is a zip file that keeps modes and symbolic links."""

import os
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

_MAX_BYTES = 8 << 30


def pack(files: Mapping[str, Path], archive: IO[bytes], *, compress: bool) -> None:
    """`files` gives the file, folder or link to store under each name."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(archive, "w", method, compresslevel=1, strict_timestamps=False) as zipped:
        for name, path in sorted(files.items()):
            if path.is_symlink():
                link = zipfile.ZipInfo(name)
                link.external_attr = (stat.S_IFLNK | 0o777) << 16
                zipped.writestr(link, os.fsencode(os.readlink(path)))
            else:
                zipped.write(path, name)


def unpack(archive: IO[bytes], folder: Path, *, with_links: bool) -> None:
    """Write nothing outside `folder`. A damaged archive raises the error of zipfile or of its codec."""
    with zipfile.ZipFile(archive) as zipped:
        if sum(member.file_size for member in zipped.infolist()) > _MAX_BYTES:
            raise zipfile.BadZipFile(f"it holds over {_MAX_BYTES >> 30} GiB")
        links = {}
        for member in zipped.infolist():
            mode = member.external_attr >> 16
            if stat.S_ISLNK(mode):
                links[Path(zipped.extract(member, folder))] = os.fsdecode(zipped.read(member))
            else:
                needed = 0o700 if member.is_dir() else 0o400
                os.chmod(zipped.extract(member, folder), mode & 0o777 | needed)
    # Links are made last, in place of plain files, so that no member is written through one.
    for path, target in links.items():
        path.unlink()
        if with_links:
            path.symlink_to(target)
