"""Access to Cloud Storage from the control node."""

import contextlib
import os

from trainer.spec.errors import RequestError
from trainer.spec.storage.record_folder import RUN
from trainer.spec.storage.store import Bucket


def open_bucket(url: str) -> Bucket:
    """Open the bucket with the first of the user's logins that it accepts."""
    if os.environ.get("STORAGE_EMULATOR_HOST") not in (None, "", "default"):
        return Bucket(url, lambda: None)
    if os.environ.get("PODCTL_TPU_ENDPOINT"):
        raise RequestError(f"Cannot use {url}: with PODCTL_TPU_ENDPOINT set, podctl has no Google login.")
    from podctl.pods.gcp.login import login_for

    login = login_for("/".join(url.split("/")[:3]))
    if not login.is_chosen:
        # If no login may read it, the caller's own first call reports that.
        with contextlib.suppress(RequestError):
            login.call(
                lambda identity: Bucket(url, lambda: identity).read(RUN),
                lambda error: isinstance(error, RequestError),
            )
    return Bucket(url, lambda: login.identity)
