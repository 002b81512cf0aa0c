"""Buckets, as the control node reaches them."""

import contextlib
import os

from trainer.spec.errors import RequestError
from trainer.spec.storage.record_folder import RUN
from trainer.spec.storage.store import Bucket


def open_bucket(url: str) -> Bucket:
    """With the first of the user's logins that it accepts."""
    if os.environ.get("STORAGE_EMULATOR_HOST") not in (None, "", "default"):
        return Bucket(url, lambda: None)
    if os.environ.get("PODCTL_TPU_ENDPOINT"):
        raise RequestError(f"Cannot use {url}: with PODCTL_TPU_ENDPOINT set, podctl has no Google login.")
    from podctl.pods.gcp.login import login_for

    login = login_for("/".join(url.split("/")[:3]))
    if not login.is_chosen:
        # If none may read it, the caller hears that from its own call.
        with contextlib.suppress(RequestError):
            login.call(
                lambda identity: Bucket(url, lambda: identity).read(RUN),
                lambda error: isinstance(error, RequestError),
            )
    return Bucket(url, lambda: login.identity)
