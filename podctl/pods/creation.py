"""`pod create`: build an order from the user's options and the previous order, and send it to Google."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from podctl.notices import notify
from podctl.pods import CLOUD_KINDS
from podctl.pods.gcp.kind import GcpKind, ReportState
from podctl.pods.gcp.pod import CLOUD_NAME, GcpPod
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import GcpSettings, Order
from podctl.pods.reference import PodRef
from podctl.pods.registry import kind_named
from podctl.pods.settings import check_pod_name, stored_kind
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

_MAX_SCRIPT_BYTES = 256 << 10  # Google's limit for one metadata value
_TPU_API, _COMPUTE_ENGINE = CLOUD_KINDS


def plan_order(
    ref: PodRef, access: Mapping[str, Any], api: str | None, options: Mapping[str, Any]
) -> tuple[GcpPod[Any, Any], Order]:
    """Return the pod and its order. `options` has an `Order`'s fields, with None where the user gave none."""
    accelerator = options["accelerator"] and parse_accelerator(options["accelerator"]).name
    stored = GcpSettings.load_even_if_deleted(check_pod_name(ref.name))
    last = stored.order if stored else None  # It may have been for another project.
    kind = _kind(api or _default_api(accelerator, stored))
    pod = kind.pod_class.named(ref)
    pod.change_access(access)
    if not accelerator and not last:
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
    if stored and last and not accelerator:
        fields = last.model_dump(exclude={"runtime_version", "disk_gib"} if stored.kind != pod.KIND else None)
    else:
        # A pod without external addresses stays so in the next order, as its route does.
        route = pod.settings.route
        is_private = route == "internal" or (route == "iap" and last is not None and not last.external_ips)
        fields = {"external_ips": not is_private}
    if _chooses_capacity(options):  # The new kind of capacity replaces that of the previous order.
        fields |= {"spot": False, "flex_start": False, "reservation": None, "max_run_hours": None}
    chosen = {**options, "accelerator": accelerator}
    order = Order.model_validate(fields | {key: value for key, value in chosen.items() if value is not None})
    if order.max_run_hours and not order.flex_start:
        raise RequestError("--max-run-hours needs --flex-start.", hint="Add that, or leave it out.")
    kind.check_order(order)
    if pod.settings.route == "iap" and order.external_ips:
        notify("The workers get external addresses, which IAP does not need. --internal-ip gives none.")
    return pod, order


def create(
    pod: GcpPod[Any, Any], order: Order, report: ReportState, say: Callable[[str], None], *, waits: bool
) -> None:
    def on_queued() -> None:
        pod.remember_as_last()
        say(f"Queued {pod.name} ({order}) in {pod.settings.zone}, project {pod.settings.project}.")

    _refuse_namesake_in_other_api(pod)
    _kind(pod.KIND).create(pod, order, report, on_queued, waits=waits)


def _kind(name: str) -> GcpKind[GcpPod[Any, Any], Any]:
    return cast(GcpKind[GcpPod[Any, Any], Any], kind_named(name))


def _default_api(accelerator: str | None, stored: GcpSettings | None) -> str:
    if accelerator:
        return _TPU_API if parse_accelerator(accelerator).family.runtime_version else _COMPUTE_ENGINE
    return _COMPUTE_ENGINE if stored and stored.kind == _COMPUTE_ENGINE else _TPU_API


def _chooses_capacity(options: Mapping[str, Any]) -> bool:
    """Return whether the options choose a kind of capacity. Refuse if they choose two."""
    spot, flex_start, reservation = options["spot"], options["flex_start"], options["reservation"]
    hint = "Choose one of the two."
    if (spot or flex_start) and reservation:
        raise RequestError(f"A {'spot' if spot else 'flex-start'} pod cannot use a reservation.", hint=hint)
    if spot and flex_start:
        raise RequestError("A pod cannot be both spot and flex-start.", hint=hint)
    return bool(spot or flex_start or reservation)


def _refuse_namesake_in_other_api(pod: GcpPod[Any, Any]) -> None:
    """Refuse a name that the other API has: `--pod NAME` would find one pod, while both are billed."""
    if pod.KIND == _TPU_API and stored_kind(pod.name) != _COMPUTE_ENGINE:
        return
    other = _kind(_COMPUTE_ENGINE if pod.KIND == _TPU_API else _TPU_API).pod_class.named(pod.ref)
    try:
        if other.refresh(thoroughly=True).is_empty:
            return
    except Refused as refusal:
        if refusal.may_be_the_zone:
            return
        raise
    raise other.name_taken()


def read_script(path: Path) -> str:
    text = read_text(path.expanduser())
    if len(text.encode()) > _MAX_SCRIPT_BYTES:
        raise RequestError(
            f"{path} is past the limit of {_MAX_SCRIPT_BYTES >> 10} KiB for a start-up script.",
            hint="Have a short script fetch the rest.",
        )
    return text
