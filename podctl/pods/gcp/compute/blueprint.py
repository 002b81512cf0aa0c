"""Build the requests that ask Compute Engine for a pod: the one that was ordered, or one like a lost pod.

An order sets much that Compute Engine has defaults for, because those would not suit the trainer.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any, Self

from podctl.pods.gcp.api import in_region_of
from podctl.pods.gcp.compute.api import ComputeEngineApi
from podctl.pods.gcp.compute.resources import SERIES, ComputeEngineResources, Owner
from podctl.pods.gcp.compute.schema import (
    NOTICE_FIELD,
    POLICIES,
    TEMPLATES,
    Metadata,
    Policy,
    Scheduling,
    last_part,
)
from podctl.pods.gcp.settings import Order
from podctl.pods.reference import region_of
from podctl.stored import Stored
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError

Json = dict[str, Any]

# This is the longest that a flex-start request for one instance may wait. It is unconfirmed for TPUs.
_SECONDS_IN_THE_QUEUE = 7200
# These fields of an instance are copied whole. Its disks, networks and metadata also hold generated values.
_COPIED_FIELDS = (
    *("advancedMachineFeatures", "canIpForward", "confidentialInstanceConfig", "labels"),
    *("networkPerformanceConfig", "reservationAffinity", "scheduling", "serviceAccounts"),
    "shieldedInstanceConfig",
)
_GENERATED_METADATA = (
    "created-by",
    "instance-template",
    "tpu-env",
    "worker-network-endpoints",
    "agent-worker-number",
)

_DISK_GIB = 200  # Compute Engine's default of 10 GiB would not hold the trainer's environment.
_NOTICE_SECONDS = 120  # The default of 0 leaves a save only the 30 s of the shutdown.
_FLEX_START_HOURS = 7 * 24  # the maximum
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # Only the account's roles then limit access.
RESERVATION = re.compile(r"(projects/[\w.:-]+/)?(?(1)(?:\w+/[\w-]+/)?(reservations/))([a-z0-9-]+)", re.ASCII)


class ComputeEngineBlueprint(Stored, defer_build=True):  # `exec` imports this module, and needs no blueprint.
    """Everything needed to request a pod. It stays on the control node: its script may hold secrets."""

    properties: Json  # the properties of each VM, as in an instance template
    hosts: int = 1
    is_group: bool = False
    topology: str | None = None
    group_id: int = 0  # the id of the group that it was copied from
    is_reserved: bool = False  # Its VMs used a reservation, which is paid for in any case.

    @classmethod
    def from_resources(cls, api: ComputeEngineApi, resources: ComputeEngineResources) -> Self | None:
        """Describe an existing pod. Refuse a group whose new VMs could cost more than its present ones."""
        if group := resources.group:
            policy = api.get(Policy, group.policy_path) if group.policy_path else None
            blueprint = cls(
                properties=api.raw_json(group.template_path)["properties"],
                hosts=resources.hosts,
                is_group=True,
                topology=policy.topology if policy and policy.topology else None,
                group_id=group.id,
            )
        elif resources.main:
            blueprint = cls(properties=_copy_instance(api, resources.main.path))
        else:
            return None
        tier = blueprint.scheduling.tier
        if tier != "SPOT" and (others := {vm.scheduling.tier for vm in resources.instances} - {tier}):
            raise RequestError(
                f"The VMs of {resources.name} are {min(others)}, but its template now asks for {tier} ones, "
                "so a replacement could cost more.",
                hint="Give the group a template like its VMs, or make a pod with `podctl pod create`.",
            )
        blueprint.is_reserved = any(vm.reservation for vm in resources.instances)
        return blueprint

    def without_notice(self) -> Self | None:
        """Return a copy that does not ask for a longer preemption notice, or None if this one does not."""
        scheduling = dict(self.properties.get("scheduling", {}))
        if scheduling.pop(NOTICE_FIELD, None) is None:
            return None
        return self.model_copy(update={"properties": self.properties | {"scheduling": scheduling}})

    @property
    def scheduling(self) -> Scheduling:
        return Scheduling.model_validate(self.properties.get("scheduling", {}))

    def instance(self, api: ComputeEngineApi, owner: Owner) -> Json:
        """Return the request for one instance. Unlike an instance template, it names types by their zone."""
        body = self._properties_in(owner.zone)
        body["machineType"] = api.in_zone(owner.zone, "machineTypes", body["machineType"])
        for params in (disk["initializeParams"] for disk in body["disks"] if "initializeParams" in disk):
            params["diskType"] = api.in_zone(owner.zone, "diskTypes", params["diskType"])
        if self.scheduling.provisioning_model == "FLEX_START":
            body["params"] = {"requestValidForDuration": {"seconds": str(_SECONDS_IN_THE_QUEUE)}}
        return {**body, "name": owner.pod, "description": owner.description}

    def parts(self, owner: Owner) -> dict[str, Json]:
        """Return the requests for a group's instance template and workload policy, by collection."""
        common = {"name": owner.part_name, "description": owner.description}
        policy = {"workloadPolicy": {"type": "HIGH_THROUGHPUT", "acceleratorTopology": self.topology}}
        return {
            TEMPLATES: {**common, "properties": self._properties_in(owner.zone)},
            **({POLICIES: common | policy} if self.topology else {}),
        }

    def group(self, api: ComputeEngineApi, owner: Owner) -> Json:
        body = {
            "name": owner.pod,
            "description": owner.description,
            "baseInstanceName": owner.pod[:58],
            "instanceTemplate": api.in_region(owner.zone, TEMPLATES, owner.part_name),
            "targetSize": self.hosts,
        }
        slice_fields = {
            "targetSizePolicy": {"mode": "BULK"},
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
            "resourcePolicies": {"workloadPolicy": api.in_region(owner.zone, POLICIES, owner.part_name)},
        }
        return body | slice_fields if self.topology else body

    def _properties_in(self, zone: str) -> Json:
        properties = copy.deepcopy(self.properties)
        for network in properties.get("networkInterfaces", ()):
            if subnetwork := network.get("subnetwork"):
                network["subnetwork"] = in_region_of(zone, subnetwork)
        return properties


def _copy_instance(api: ComputeEngineApi, path: str) -> Json:
    instance = api.raw_json(path)
    items = instance.get("metadata", {}).get("items", ())
    return {
        **_only(instance, *_COPIED_FIELDS),
        "machineType": last_part(instance["machineType"]),
        "tags": _only(instance.get("tags", {}), "items"),
        "metadata": {"items": [item for item in items if item["key"] not in _GENERATED_METADATA]},
        "networkInterfaces": [
            {
                **_only(network, "network", "subnetwork", "nicType", "stackType", "queueCount"),
                "accessConfigs": [
                    _only(config, "type", "networkTier") for config in network.get("accessConfigs", ())
                ],
            }
            for network in instance["networkInterfaces"]
        ],
        "disks": [_copy_disk(api, disk) for disk in instance["disks"]],
    }


def _copy_disk(api: ComputeEngineApi, attached: Json) -> Json:
    """Reattach a disk that outlives its instance. Create any other again, from its original image."""
    request = _only(attached, "boot", "autoDelete", "deviceName", "mode", "interface")
    if not attached.get("autoDelete"):
        return request | _only(attached, "source")
    disk = api.raw_json(attached["source"])
    params = _only(disk, "sourceImage", "sourceSnapshot", "provisionedIops", "provisionedThroughput")
    params |= {"diskSizeGb": disk["sizeGb"], "diskType": last_part(disk["type"])}
    request["initializeParams"] = params
    if key := disk.get("diskEncryptionKey", {}).get("kmsKeyName"):
        request["diskEncryptionKey"] = {"kmsKeyName": key.partition("/cryptoKeyVersions/")[0]}
    return request


def _only(fields: Mapping[str, Any], *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}


def blueprint_for(order: Order, zone: str, login_metadata: Mapping[str, str]) -> ComputeEngineBlueprint:
    accelerator = parse_accelerator(order.accelerator)
    series, hosts = SERIES[accelerator.family.name], accelerator.hosts
    chips = accelerator.chips // hosts
    disk = {
        "sourceImage": _in_collection("global/images", order.runtime_version or series.image),
        "diskType": series.disk_type,
        "diskSizeGb": str(order.disk_gib or _DISK_GIB),
    }
    # With guest attributes, the VMs publish their host keys.
    metadata = {"enable-guest-attributes": "TRUE", **login_metadata}
    if order.startup_script:
        metadata["startup-script"] = order.startup_script
    properties = {
        "machineType": f"{series.name}-{chips}t",
        "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
        "networkInterfaces": [_network(order, zone)],
        "serviceAccounts": [{"email": order.service_account or "default", "scopes": [_SCOPE]}],
        "metadata": Metadata.from_mapping(metadata).as_json(),
        **_capacity(order, is_group=hosts > 1),
        **({"advancedMachineFeatures": {"threadsPerCore": 1}} if chips == 8 else {}),
    }
    topology = accelerator.topology if hosts > 1 else None
    return ComputeEngineBlueprint(properties=properties, hosts=hosts, is_group=hosts > 1, topology=topology)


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
            "values": [RESERVATION.sub(r"\1\2\3", order.reservation)],  # without any zone
        }
    else:
        return {"scheduling": scheduling}
    return {"scheduling": scheduling, "reservationAffinity": affinity}
