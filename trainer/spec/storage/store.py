"""Read and write small files in a folder or a bucket. Google's client is imported only for a bucket."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trainer.spec.errors import RequestError, TransientError, WorkError
from trainer.spec.faults import is_transient, status_of
from trainer.spec.stored import atomic_file

_CALL_SECONDS = 30
_RETRY_SECONDS = 8
_UPLOAD_CHUNK_BYTES = 16 << 20  # Each chunk must upload within _CALL_SECONDS.
_DRAFT = re.compile(r"\.[0-9a-f]{16}")  # a file that `atomic_file` is writing
# A pod's account can seldom read a bucket's metadata, so a zonal bucket is recognized by the error's text.
_ZONAL_REFUSAL = re.compile(r"requires appendable objects|Zonal (buckets|objects) ")


class Store(Protocol):
    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None:
        """Write the file atomically."""

    def upload(self, name: str, path: Path) -> None:
        """Write a local file of any size atomically."""

    def download(self, name: str, path: Path) -> None:
        """Replace a local file of any size atomically, and create its parent folders."""

    def grow(self, name: str, content: bytes) -> None:
        """Write `content`, which starts with the file's present content. An open reader sees the rest."""

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        """Write only if the file holds `expected`, where None means no file. Return whether it did."""

    def remove(self, name: str) -> None: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """Map the full name of each file below `folder` to its size. "" means the whole store."""

    def steps(self) -> list[int]:
        """List the steps of all checkpoints in order, including incomplete ones."""


def open_store(place: str, credentials: Callable[[], Any] = lambda: None) -> Store:
    """A bucket uses the machine's default credentials if `credentials` returns None."""
    return Bucket(place, credentials) if place.startswith("gs://") else Folder(Path(place))


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        with atomic_file(self._path / name) as draft:
            draft.write_bytes(content)

    def upload(self, name: str, path: Path) -> None:
        with atomic_file(self._path / name) as draft:
            shutil.copy(path, draft)

    def download(self, name: str, path: Path) -> None:
        with atomic_file(path) as draft:
            shutil.copy(self._path / name, draft)

    def grow(self, name: str, content: bytes) -> None:
        with self._with_parents_made(name).open("ab") as file:
            file.write(content[file.tell() :])

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        with self._with_parents_made(f"{name}.lock").open("a") as lock:
            with contextlib.suppress(OSError):  # Lustre is often mounted without locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if is_as_expected := self.read(name) == expected:
                self.write(name, content)
            return is_as_expected

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        for root, _, names in os.walk(self._path / folder):
            for path in (Path(root, name) for name in names if not _DRAFT.fullmatch(name)):
                with contextlib.suppress(FileNotFoundError):
                    sizes[str(path.relative_to(self._path))] = path.stat().st_size
        return sizes

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._path.glob("*") if path.name.isdecimal())

    def _with_parents_made(self, name: str) -> Path:
        (self._path / name).parent.mkdir(parents=True, exist_ok=True)
        return self._path / name


class BucketDescription(NamedTuple):
    locations: list[str]  # such as `us-central2`, `us-central1-a` for a zone, or `eu` for several regions
    location_type: str  # `zone`, `region`, `dual-region` or `multi-region`
    storage_class: str  # such as `STANDARD` or `RAPID`
    soft_delete_seconds: int  # how long a deleted object is kept and billed; 0 if soft delete is off

    @property
    def is_zonal(self) -> bool:
        return self.location_type == "zone" or self.storage_class == "RAPID"


def zonal_bucket_error(url: str) -> RequestError:
    return RequestError(
        f"Cannot save to {url}: it is a zonal (Rapid) bucket, which takes no writes through Cloud Storage's "
        "JSON API.",
        hint="Use a regional bucket in the pod's region: --storage gs://BUCKET/runs.",
    )


class Bucket:
    def __init__(self, url: str, credentials: Callable[[], Any]) -> None:
        import google.cloud.storage as storage
        from google.auth.credentials import AnonymousCredentials

        name, _, path = url.removeprefix("gs://").partition("/")
        self._url, self._prefix = url, f"{path.strip('/')}/".lstrip("/")
        self._limits = {
            "timeout": _CALL_SECONDS,
            "retry": storage.retry.DEFAULT_RETRY.with_timeout(_RETRY_SECONDS),
        }
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
        with self._translating_errors():
            if emulator in ("", "default"):
                client = storage.Client(None, credentials())
            else:
                address = emulator if "://" in emulator else f"http://{emulator}"
                client = storage.Client(
                    None, AnonymousCredentials(), client_options={"api_endpoint": address}
                )
            self._bucket = client.bucket(name)

    def read(self, name: str) -> bytes | None:
        return self._read(name)[0]

    def write(self, name: str, content: bytes) -> None:
        with self._translating_errors():
            self._blob(name).upload_from_string(content, **self._limits)

    grow = write

    def upload(self, name: str, path: Path) -> None:
        blob = self._bucket.blob(self._prefix + name, chunk_size=_UPLOAD_CHUNK_BYTES)
        with path.open("rb") as file, self._translating_errors():
            blob.upload_from_file(file, size=os.fstat(file.fileno()).st_size, **self._limits)

    def download(self, name: str, path: Path) -> None:
        with atomic_file(path) as draft, draft.open("wb") as file, self._translating_errors():
            self._blob(name).download_to_file(file, **self._limits)

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        from google.api_core.exceptions import PreconditionFailed

        current, generation = self._read(name)
        with self._translating_errors(), contextlib.suppress(PreconditionFailed):
            if current == expected:
                self._blob(name).upload_from_string(content, if_generation_match=generation, **self._limits)
                return True
        # If a write's response is lost, the client retries it, and the retry fails its precondition.
        return current == expected and self.read(name) == content

    def remove(self, name: str) -> None:
        from google.api_core.exceptions import NotFound

        with self._translating_errors(), contextlib.suppress(NotFound):
            self._blob(name).delete(**self._limits)

    def sizes(self, folder: str) -> dict[str, int]:
        with self._translating_errors():
            blobs = self._bucket.list_blobs(prefix=self._prefix + f"{folder}/".lstrip("/"), **self._limits)
            return {blob.name.removeprefix(self._prefix): blob.size for blob in blobs if blob.name[-1] != "/"}

    def steps(self) -> list[int]:
        with self._translating_errors():
            listing = self._bucket.list_blobs(prefix=self._prefix, delimiter="/", **self._limits)
            names = [
                prefix.removeprefix(self._prefix)[:-1] for page in listing.pages for prefix in page.prefixes
            ]
        return sorted(map(int, filter(str.isdecimal, names)))

    def describe(self) -> BucketDescription:
        """This needs the permission `storage.buckets.get`, which a pod's account often lacks."""
        bucket = self._bucket
        with self._translating_errors():
            bucket.reload(**self._limits)
        return BucketDescription(
            [place.lower() for place in bucket.data_locations or [bucket.location] if place],
            bucket.location_type or "",
            bucket.storage_class or "",
            bucket.soft_delete_policy.retention_duration_seconds or 0,
        )

    def _read(self, name: str) -> tuple[bytes | None, int]:
        from google.api_core.exceptions import NotFound

        blob = self._blob(name)
        with self._translating_errors(), contextlib.suppress(NotFound):
            return blob.download_as_bytes(**self._limits), int(blob.generation or 0)
        return None, 0

    def _blob(self, name: str) -> Any:
        return self._bucket.blob(self._prefix + name)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import DataCorruption

        try:
            yield
        except (GoogleAPIError, GoogleAuthError, DataCorruption, OSError, ValueError) as error:
            fault = getattr(error, "cause", None) or error
            status = status_of(fault)
            reason = f"it answered {status}" if status else type(fault).__name__
            message = f"Cannot use {self._url}: {reason}."
            if is_transient(error):
                raise TransientError(message, hint="Check your network, and try again in a while.") from None
            if status == 400 and _ZONAL_REFUSAL.search(str(fault)):
                raise zonal_bucket_error(self._url) from None
            is_refused = isinstance(fault, GoogleAuthError) or status in (400, 401, 403, 404)
            kind = RequestError if is_refused else WorkError
            raise kind(message, hint="Check the bucket's name, your login and your network.") from None


def storage_of(place: str) -> str:
    """Return the parent of a run's folder."""
    return place.rpartition("/")[0] or "/"
