"""From what `pod create` was given to a blueprint. Compute Engine's defaults would not suit the trainer."""

import re
from collections.abc import Mapping

from podctl.pods.gcp.compute.api import region_of
from podctl.pods.gcp.compute.blueprint import Blueprint, Json
from podctl.pods.gcp.compute.machine_types import SERIES
from podctl.pods.gcp.compute.schema import NOTICE_FIELD, Metadata
from podctl.pods.gcp.settings import ANY_RESERVATION, Order
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError

_DISK_GIB = 200  # Compute Engine's default of 10 GiB would not hold the trainer's environment.
_NOTICE_SECONDS = 120  # The default of 0 leaves a save only the 30 s of the shutdown.
_FLEX_START_HOURS = 7 * 24  # the most
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # The account's roles then decide, as for buckets.
_RESERVATION = re.compile(r"(projects/[\w.:-]+/)?(?(1)(?:\w+/[\w-]+/)?(reservations/))([a-z0-9-]+)", re.ASCII)


def check(order: Order) -> None:
    accelerator = parse_accelerator(order.accelerator)
    family = accelerator.family
    if family.name not in SERIES:
        raise RequestError(
            f"Compute Engine offers {', '.join(SERIES)}, and not {family.name}.", hint="Leave out --api."
        )
    if order.slices > 1:
        raise RequestError(
            "Compute Engine has no multislice.", hint="Ask for one larger slice, with --slices 1."
        )
    if not accelerator.topology:
        raise RequestError(
            f"podctl knows no topology for {accelerator.name}.",
            hint=f"`podctl pod accelerators {family.name}` lists the sizes.",
        )
    if order.reservation == ANY_RESERVATION:
        raise RequestError("Compute Engine needs the reservation's name.", hint="Pass --reservation NAME.")
    if order.reservation and not _RESERVATION.fullmatch(order.reservation):
        raise RequestError(
            f"'{order.reservation}' is not the name of a reservation.",
            hint="Give its name, or for another project's: projects/PROJECT/reservations/NAME.",
        )


def blueprint_for(order: Order, zone: str, login_metadata: Mapping[str, str]) -> Blueprint:
    accelerator = parse_accelerator(order.accelerator)
    series, hosts = SERIES[accelerator.family.name], accelerator.hosts
    chips = accelerator.chips // hosts
    disk = {
        "sourceImage": _in_collection("global/images", order.runtime_version or series.image),
        "diskType": series.disk_type,
        "diskSizeGb": str(order.disk_gib or _DISK_GIB),
    }
    script = {"startup-script": order.startup_script} if order.startup_script else {}
    properties = {
        "machineType": f"{series.name}-{chips}t",
        "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
        "networkInterfaces": [_network(order, zone)],
        "serviceAccounts": [{"email": order.service_account or "default", "scopes": [_SCOPE]}],
        # With guest attributes, the VMs publish their host keys.
        "metadata": Metadata.of({"enable-guest-attributes": "TRUE", **login_metadata, **script}).as_json(),
        **_capacity(order, is_group=hosts > 1),
        **({"advancedMachineFeatures": {"threadsPerCore": 1}} if chips == 8 else {}),
    }
    topology = accelerator.topology if hosts > 1 else None
    return Blueprint(properties=properties, hosts=hosts, is_group=hosts > 1, topology=topology)


def _in_collection(collection: str, name: str) -> str:
    return name if "global/" in name or "regions/" in name else f"{collection}/{name}"


def _network(order: Order, zone: str) -> Json:
    network: Json = {"accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]} if order.external_ips else {}
    if order.subnetwork:
        network["subnetwork"] = _in_collection(f"regions/{region_of(zone)}/subnetworks", order.subnetwork)
    if order.network or not order.subnetwork:
        network["network"] = _in_collection("global/networks", order.network or "default")
    return network


def _capacity(order: Order, *, is_group: bool) -> Json:
    scheduling: Json = {"onHostMaintenance": "TERMINATE", "automaticRestart": not order.spot}
    affinity: Json = {"consumeReservationType": "NO_RESERVATION"}
    if order.spot:
        # A group refuses DELETE for Spot VMs, and a TPU instance alone cannot be stopped.
        action = "STOP" if is_group else "DELETE"
        scheduling |= {"provisioningModel": "SPOT", "instanceTerminationAction": action}
        scheduling[NOTICE_FIELD] = {"seconds": str(_NOTICE_SECONDS)}
    elif order.flex_start:
        duration = {"seconds": str((order.max_run_hours or _FLEX_START_HOURS) * 3600)}
        scheduling |= {"provisioningModel": "FLEX_START", "instanceTerminationAction": "DELETE"}
        scheduling["maxRunDuration"] = duration
    elif order.reservation:
        scheduling |= {"provisioningModel": "RESERVATION_BOUND", "instanceTerminationAction": "DELETE"}
        affinity = {
            "consumeReservationType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [_RESERVATION.sub(r"\1\2\3", order.reservation)],  # without any zone
        }
    else:
        return {"scheduling": scheduling}
    return {"scheduling": scheduling, "reservationAffinity": affinity}
