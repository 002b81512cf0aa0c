"""Let only one `data prepare` write to a folder: by a lock on a disk, and by a lease in a bucket."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator

from trainer.spec.errors import RequestError, WorkError
from trainer.spec.sources.files import is_url
from trainer.spec.storage.lease import LeaseFile
from trainer.spec.storage.store import open_store

LEASE = ".podctl-lease"
_SECONDS_BETWEEN_RENEWALS, _SECONDS_TO_LAPSE = 3, 20


def exclusively(folder: str) -> contextlib.AbstractContextManager[None]:
    if folder.startswith("gs://"):
        return _leased(folder)
    return contextlib.nullcontext() if is_url(folder) else _locked(folder)


def _at_work(folder: str) -> RequestError:
    return RequestError(
        f"Another `podctl data prepare` is at work in {folder}.", hint="Wait for it, or name another folder."
    )


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except FileExistsError:
        raise RequestError(f"{folder} is a file.", hint="Name a folder for the shards.") from None
    except OSError as error:
        raise WorkError(
            f"Cannot write to {folder}: {error.strerror}.", hint="Check the permissions there."
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _at_work(folder) from None
        except OSError:
            pass  # Lustre is often mounted without locks.
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _leased(folder: str) -> Iterator[None]:
    lease = LeaseFile(
        open_store(folder),
        LEASE,
        secrets.token_bytes,
        renew_every=_SECONDS_BETWEEN_RENEWALS,
        lapse_after=_SECONDS_TO_LAPSE,
    )
    while lease.read() is not None and not lease.has_lapsed():
        if not lease.wait_for_lapse():
            raise _at_work(folder)
    if not lease.take():
        raise _at_work(folder)
    try:
        yield
    finally:
        lease.release(None)
