"""`pod create`: from what the user gave, and what was ordered last time, to a pod in one of Google's APIs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from podctl.notices import notify
from podctl.pods import CLOUD_KINDS
from podctl.pods.gcp.kind import GoogleKind, Report
from podctl.pods.gcp.pod import CLOUD_NAME, GooglePod
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import ANY_RESERVATION, GoogleSettings, Order
from podctl.pods.reference import PodRef
from podctl.pods.registry import kind_named
from podctl.pods.settings import check_pod_name, stored_kind
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

_MAX_SCRIPT_BYTES = 256 << 10  # Google's limit for one metadata value
_CLOUD, _COMPUTE = CLOUD_KINDS


@dataclass(frozen=True)
class OrderOptions:
    """None for what was not given."""

    accelerator: str | None
    api: str | None
    spot: bool
    flex_start: bool
    max_run_hours: int | None
    reserved: bool
    reservation: str | None
    slices: int | None
    runtime_version: str | None
    disk_gib: int | None
    service_account: str | None
    network: str | None
    subnetwork: str | None
    startup_script: Path | None
    internal_ip: bool | None


def plan_order(
    named: PodRef, access: Mapping[str, Any], options: OrderOptions
) -> tuple[GooglePod[Any], Order]:
    stored = GoogleSettings.of(check_pod_name(named.name))
    last = stored.order if stored else None  # in any project
    kind = _kind(options.api or _default_api(options.accelerator, stored))
    pod = kind.pod_class.named(named)
    pod.change_access(access)
    if not options.accelerator and not last:
        raise RequestError(
            "Say which accelerator.", hint="Such as --accelerator v4-64; see `podctl pod accelerators`."
        )
    if not pod.settings.zone:
        raise RequestError(
            "Say which zone.", hint="Pass --zone, or run `gcloud config set compute/zone ZONE`."
        )
    if not CLOUD_NAME.fullmatch(pod.name):
        raise RequestError(
            f"'{pod.name}' cannot be the name of a Cloud TPU.",
            hint="Use small letters, digits and '-', starting with a letter.",
        )
    if stored and last and not options.accelerator:
        fields = last.model_dump(exclude={"runtime_version", "disk_gib"} if stored.kind != pod.KIND else None)
    else:
        # Like the way in, having no external addresses lasts from one order to the next.
        route = pod.settings.route
        is_private = route == "internal" or (route == "iap" and last is not None and not last.external_ips)
        fields = {"external_ips": not is_private}
    order = Order.model_validate(fields | _capacity(options) | _given(options))
    if order.max_run_hours and not order.flex_start:
        raise RequestError("--max-run-hours needs --flex-start.", hint="Add that, or leave it out.")
    kind.check_order(order)
    if pod.settings.route == "iap" and order.external_ips:
        notify("The workers get external addresses, which IAP does not need. --internal-ip gives none.")
    return pod, order


def create(
    pod: GooglePod[Any], order: Order, report: Report, say: Callable[[str], None], *, waits: bool
) -> None:
    def on_queued() -> None:
        pod.remember_as_last()
        say(f"Queued {pod.name} ({order}) in {pod.settings.zone}, project {pod.settings.project}.")

    _refuse_namesake_in_other_api(pod)
    _kind(pod.KIND).create(pod, order, report, on_queued, waits=waits)


def _kind(name: str) -> GoogleKind[GooglePod[Any], Any]:
    return cast(GoogleKind[GooglePod[Any], Any], kind_named(name))


def _default_api(accelerator: str | None, stored: GoogleSettings | None) -> str:
    if accelerator:
        return _CLOUD if parse_accelerator(accelerator).family.runtime_version else _COMPUTE
    return _COMPUTE if stored and stored.kind == _COMPUTE else _CLOUD


def _capacity(options: OrderOptions) -> dict[str, Any]:
    """One that is named takes the place of the last order's."""
    reservation = options.reservation or (ANY_RESERVATION if options.reserved else None)
    if (options.spot or options.flex_start) and reservation:
        raise RequestError(
            f"A {'spot' if options.spot else 'flex-start'} pod cannot use a reservation.",
            hint="Choose one of the two.",
        )
    if options.spot and options.flex_start:
        raise RequestError("A pod cannot be both spot and flex-start.", hint="Choose one of the two.")
    terms = {"spot": options.spot, "flex_start": options.flex_start, "reservation": reservation}
    return {**terms, "max_run_hours": None} if any(terms.values()) else {}


def _given(options: OrderOptions) -> dict[str, Any]:
    given = {
        "accelerator": options.accelerator and parse_accelerator(options.accelerator).name,
        "max_run_hours": options.max_run_hours,
        "slices": options.slices,
        "runtime_version": options.runtime_version,
        "disk_gib": options.disk_gib,
        "service_account": options.service_account,
        "network": options.network,
        "subnetwork": options.subnetwork,
        "startup_script": options.startup_script and _read_script(options.startup_script),
        "external_ips": None if options.internal_ip is None else not options.internal_ip,
    }
    return {key: value for key, value in given.items() if value is not None}


def _refuse_namesake_in_other_api(pod: GooglePod[Any]) -> None:
    """`--pod NAME` would find only one of the two, and the other would bill unseen."""
    if pod.KIND == _CLOUD and stored_kind(pod.name) != _COMPUTE:
        return
    other = _kind(_COMPUTE if pod.KIND == _CLOUD else _CLOUD).pod_class.named(pod.ref)
    try:
        if other.refresh(thoroughly=True).is_empty:
            return
    except Refused as refusal:
        if refusal.may_be_the_zone:
            return
        raise
    raise other.name_taken()


def _read_script(path: Path) -> str:
    text = read_text(path.expanduser())
    if len(text.encode()) > _MAX_SCRIPT_BYTES:
        raise RequestError(
            f"{path} is past the limit of {_MAX_SCRIPT_BYTES >> 10} KiB for a start-up script.",
            hint="Have a short script fetch the rest.",
        )
    return text
