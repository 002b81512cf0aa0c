"""Buckets, as the control node reaches them."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from podctl.pods.reference import region_of
from trainer.spec.errors import RequestError, UserError
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.workload import StepWork
from trainer.spec.recipe.schema import Recipe
from trainer.spec.storage.record_folder import RUN
from trainer.spec.storage.store import Bucket, zonal_bucket_error

# Multi-regions and the named dual-regions, by how their names start, and the regions that lie in them.
_CONTINENTS = {"us": "us-", "nam": "us-", "eu": "europe-", "asia": "asia-"}
_MOST_DELETED_PER_KEPT = 10
_USUAL_UTILIZATION = 0.4
_USUAL_VOCABULARY = 50_000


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


def check_checkpoint_bucket(folder: str, recipe: Recipe, peak_flops: float | None) -> None:
    """Refuse a bucket that cannot take checkpoints, or that would bill far more of them than are kept.

    `peak_flops` is the whole pod's, if it has TPUs. A bucket that this machine may not ask is passed over.
    """
    if not folder.startswith("gs://"):
        return
    bucket = f"gs://{folder.split('/')[2]}"
    try:
        description = open_bucket(bucket).describe()
    except UserError:
        return
    if description.is_zonal:
        raise zonal_bucket_error(bucket)
    checkpoint, seconds = recipe.checkpoint, description.soft_delete_seconds
    kept = checkpoint.keep + (recipe.train.steps // checkpoint.keep_every if checkpoint.keep_every else 0)
    deleted = _saves_within(seconds, recipe, peak_flops) - checkpoint.keep
    if seconds and deleted > _MOST_DELETED_PER_KEPT * kept and not checkpoint.allow_soft_delete:
        raise RequestError(
            f"{bucket} has soft delete on, so it keeps and bills each deleted checkpoint for "
            f"{seconds / 86_400:.0f} days. That would be about {deleted:,} checkpoints, "
            f"where the run keeps {kept}.",
            hint=f"Turn it off: `gcloud storage buckets update {bucket} --clear-soft-delete`. "
            "To pay for them instead, add --set checkpoint.allow_soft_delete=true",
        )


def _saves_within(seconds: float, recipe: Recipe, peak_flops: float | None) -> int:
    """Estimate the most saves that any period of this length holds."""
    checkpoint, steps = recipe.checkpoint, float(recipe.train.steps)
    by_the_clock = 0.0
    if peak_flops:  # Nothing tells how long a step takes on other hardware.
        work = StepWork(recipe, recipe.model.vocab_size or _USUAL_VOCABULARY)
        step_seconds = model_flops(work) / (peak_flops * _USUAL_UTILIZATION)
        steps = min(steps, seconds / step_seconds)
        if checkpoint.every_minutes:
            by_the_clock = min(steps * step_seconds / (60 * checkpoint.every_minutes), steps)
    return round(max(steps / checkpoint.every if checkpoint.every else 0, by_the_clock))


def region_warnings(zone: str, urls: Iterable[str]) -> Iterator[str]:
    """A bucket that this machine may not ask is passed over: only the workers need it."""
    region = region_of(zone)
    for bucket in sorted({f"gs://{url.split('/')[2]}" for url in urls if url.startswith("gs://")}):
        try:
            locations = open_bucket(bucket).describe().locations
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
