"""Let only one `data prepare` write to a folder: by a lock on a disk, and by a lease in a bucket."""

import contextlib
import fcntl
import os
import secrets
import threading
import time
from collections.abc import Iterator

from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.sources.files import is_url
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
    """A lease that changes has a live holder, so no two clocks need agree."""
    store, ended = open_store(folder), threading.Event()
    found, deadline = store.read(LEASE), time.monotonic() + _SECONDS_TO_LAPSE
    while found is not None and time.monotonic() < deadline:
        time.sleep(1)
        if (now := store.read(LEASE)) not in (None, found):
            raise _at_work(folder)
        found = now
    if not store.swap(LEASE, found, secrets.token_bytes(16)):
        raise _at_work(folder)

    def renew() -> None:
        while not ended.wait(_SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(UserError):
                store.write(LEASE, secrets.token_bytes(16))

    renewing = threading.Thread(target=renew, name="lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        ended.set()
        renewing.join()
        store.remove(LEASE)
