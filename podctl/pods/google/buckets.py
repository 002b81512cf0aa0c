"""Buckets, as the control node reaches them."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage.record_folder import RUN
from trainer.spec.storage.store import Bucket

# Multi-regions and the named dual-regions, by how their names start, and the regions that lie in them.
_CONTINENTS = {"us": "us-", "nam": "us-", "eu": "europe-", "asia": "asia-"}


def open_bucket(url: str) -> Bucket:
    """With the first of the user's logins that it accepts."""
    if os.environ.get("STORAGE_EMULATOR_HOST") not in (None, "", "default"):
        return Bucket(url, lambda: None)
    if os.environ.get("PODCTL_TPU_ENDPOINT"):
        raise RequestError(f"Cannot use {url}: with PODCTL_TPU_ENDPOINT set, podctl has no Google login.")
    from podctl.pods.google.login import login_for

    login = login_for("/".join(url.split("/")[:3]))
    if not login.is_chosen:
        # If none may read it, the caller hears that from its own call.
        with contextlib.suppress(RequestError):
            login.call(
                lambda identity: Bucket(url, lambda: identity).read(RUN),
                lambda error: isinstance(error, RequestError),
            )
    return Bucket(url, lambda: login.identity)


def region_warnings(zone: str, urls: Iterable[str]) -> Iterator[str]:
    """A bucket that this machine may not ask is passed over: only the workers need it."""
    region = zone.rpartition("-")[0]
    for bucket in sorted({f"gs://{url.split('/')[2]}" for url in urls if url.startswith("gs://")}):
        try:
            locations = open_bucket(bucket).locations()
        except UserError:
            continue
        if locations and not any(_holds(location, region) for location in locations):
            yield (
                f"warning: {bucket} is in {' and '.join(locations)}, and the pod is in {region}. "
                "Traffic between regions is slower, and is billed."
            )


def _holds(location: str, region: str) -> bool:
    if "-" in location:
        return location == region
    return any(location.startswith(name) and region.startswith(start) for name, start in _CONTINENTS.items())
