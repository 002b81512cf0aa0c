"""`pod create`: from what the user gave, and what was ordered last time, to a pod."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podctl.notices import notify
from podctl.pods.cloud import lifecycle
from podctl.pods.cloud.ordering import ANY_RESERVATION
from podctl.pods.cloud.pod import CloudPod
from podctl.pods.cloud.settings import CloudSettings, Order, mark_deleted
from podctl.pods.google.refusals import Refused
from podctl.pods.reference import PodRef
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

_MAX_SCRIPT_BYTES = 256 << 10  # Google's limit for one metadata value


@dataclass(frozen=True)
class OrderOptions:
    """None for what was not given."""

    accelerator: str | None
    spot: bool
    reserved: bool
    reservation: str | None
    slices: int | None
    runtime_version: str | None
    service_account: str | None
    network: str | None
    subnetwork: str | None
    startup_script: Path | None
    internal_ip: bool | None


def plan_order(named: PodRef, access: Mapping[str, Any], options: OrderOptions) -> tuple[CloudPod, Order]:
    reservation = options.reservation or (ANY_RESERVATION if options.reserved else None)
    if options.spot and reservation:
        raise RequestError("A spot pod cannot use a reservation.", hint="Choose one of the two.")
    pod, stored = CloudPod.named(named), CloudSettings.of(named.name)
    pod.change_access(access)
    last = stored.order if stored else None  # in any project
    earlier = None if options.accelerator else last
    if not options.accelerator and not earlier:
        raise RequestError(
            "Say which accelerator.", hint="Such as --accelerator v4-64; see `podctl pod accelerators`."
        )
    if not pod.settings.zone:
        raise RequestError(
            "Say which zone.", hint="Pass --zone, or run `gcloud config set compute/zone ZONE`."
        )
    given = {
        "accelerator": options.accelerator and parse_accelerator(options.accelerator).name,
        "slices": options.slices,
        "runtime_version": options.runtime_version,
        "service_account": options.service_account,
        "network": options.network,
        "subnetwork": options.subnetwork,
        "startup_script": options.startup_script and _read_script(options.startup_script),
        "external_ips": None if options.internal_ip is None else not options.internal_ip,
    }
    # Like the way in, having no external addresses lasts from one order to the next.
    is_private = pod.settings.route == "internal" or (
        pod.settings.route == "iap" and last is not None and not last.external_ips
    )
    fields = earlier.model_dump() if earlier else {"external_ips": not is_private}
    if options.spot or reservation:
        fields |= {"spot": options.spot, "reservation": reservation}
    order = Order.model_validate(fields | {key: value for key, value in given.items() if value is not None})
    if pod.settings.route == "iap" and order.external_ips:
        notify("The workers get external addresses, which IAP does not need. --internal-ip gives none.")
    return pod, order


def create(
    pod: CloudPod, order: Order, report: lifecycle.Report, say: Callable[[str], None], *, waits: bool
) -> None:
    try:
        lifecycle.create(pod, order, report)
        pod.remember_as_last()
        say(f"Queued {pod.name} ({order}) in {pod.settings.zone}, project {pod.settings.project}.")
        if waits:
            lifecycle.wait_or_withdraw(pod, report)
    except Refused as refusal:
        # After a server's fault the request may have got through, and must stay on the list.
        if refusal.is_for_quota and pod.resources.is_empty:
            mark_deleted(pod.ref)
        raise


def _read_script(path: Path) -> str:
    text = read_text(path.expanduser())
    if len(text.encode()) > _MAX_SCRIPT_BYTES:
        raise RequestError(
            f"{path} is past the limit of {_MAX_SCRIPT_BYTES >> 10} KiB for a start-up script.",
            hint="Have a short script fetch the rest.",
        )
    return text
