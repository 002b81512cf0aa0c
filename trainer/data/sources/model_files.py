"""A published model's files, in a folder, in a bucket or on the Hub. Any part of one can be read alone."""

import functools
import os
from typing import Any

from trainer.data.sources.data_file import HUB_SCHEME
from trainer.data.sources.storage import Storage, describe_url, range_fetcher, size_of_url
from trainer.spec.errors import RequestError, WorkError, summary
from trainer.spec.faults import with_retries
from trainer.spec.recipe.model_folders import TOKEN_HINT
from trainer.spec.recipe.origins import is_hub_name


class ModelFiles:
    def __init__(self, origin: str, storage: Storage) -> None:
        """`origin` is a folder, a URL, or a Hub name that is pinned to a commit."""
        self.origin, self._storage = origin, storage
        self._root = HUB_SCHEME + origin if is_hub_name(origin) else origin

    def size(self, name: str) -> int | None:
        if self._root.startswith(HUB_SCHEME):
            return self._size_on_hub(name)
        if "://" in self._root:
            return size_of_url(f"{self._root}/{name}")
        path = self._storage.locate(f"{self._root}/{name}")
        return os.path.getsize(path) if os.path.isfile(path) else None

    def stamp(self, name: str) -> Any:
        """Return a value that changes when the file does. A pinned file on the Hub never changes."""
        if self._root.startswith(HUB_SCHEME):
            return None
        path = f"{self._root}/{name}"
        return (
            describe_url(path).fingerprint if "://" in path else os.path.getmtime(self._storage.locate(path))
        )

    def read(self, name: str, start: int, end: int) -> bytes:
        path, parts = f"{self._root}/{name}", []
        fetch = range_fetcher(path) if "://" in path else functools.partial(self._read_local, path)
        while start < end:
            parts.append(fetch(start, end))
            if not parts[-1]:
                raise WorkError(f"{self.origin}/{name} ends too soon.", hint="Copy it again.")
            start += len(parts[-1])
        return b"".join(parts)

    def read_whole(self, name: str, max_bytes: int) -> bytes | None:
        if (size := self.size(name)) is None:
            return None
        if size > max_bytes:
            raise RequestError(f"{self.origin}/{name} is larger than the limit of {max_bytes >> 20} MiB.")
        return self.read(name, 0, size)

    def _read_local(self, path: str, start: int, end: int) -> bytes:
        with open(self._storage.locate(path), "rb") as file:
            file.seek(start)
            return file.read(end - start)

    def _size_on_hub(self, name: str) -> int | None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        from trainer.data.sources.hub import is_absent, pause_at_start

        repository, _, commit = self.origin.partition("@")
        address = hf_hub_url(repository, name, revision=commit or None)
        try:
            metadata: Any = with_retries(lambda: get_hf_file_metadata(address), repository, pause_at_start)
        except Exception as error:  # The HTTP client's errors share no base class with the others.
            if is_absent(error):
                return None
            raise RequestError(
                f"Cannot fetch {name} of the model {repository}: {summary(error).rstrip('.')}.",
                hint=f"Check that the workers can reach the Hub. {TOKEN_HINT}",
            ) from None
        return metadata.size
