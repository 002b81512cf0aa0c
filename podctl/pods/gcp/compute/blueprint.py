"""All that it takes to ask Compute Engine for a pod, and the requests that do so in any zone."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from podctl.pods.gcp.compute.api import POLICIES, TEMPLATES, Api, region_of
from podctl.pods.gcp.compute.ownership import Owner
from podctl.pods.gcp.compute.resources import PodResources
from podctl.pods.gcp.compute.schema import NOTICE_FIELD, Policy, Scheduling, last_part
from podctl.stored import Stored
from trainer.spec.errors import RequestError

Json = dict[str, Any]

# This is the longest that a flex-start request for one instance may wait. It is unconfirmed for TPUs.
_SECONDS_IN_THE_QUEUE = 7200
# Of an instance, what its maker chose. Its disks, networks and metadata are mixed with what it was given.
_CHOSEN = (
    *("advancedMachineFeatures", "canIpForward", "confidentialInstanceConfig", "labels"),
    *("networkPerformanceConfig", "reservationAffinity", "scheduling", "serviceAccounts"),
    "shieldedInstanceConfig",
)
_GIVEN_METADATA = (
    "created-by",
    "instance-template",
    "tpu-env",
    "worker-network-endpoints",
    "agent-worker-number",
)


class Blueprint(Stored):
    """It stays on the control node, because a start-up script may hold secrets."""

    properties: Json  # of each VM, as in an instance template
    hosts: int = 1
    is_group: bool = False
    topology: str | None = None
    group_id: int = 0  # of the one that it was drawn from
    is_reserved: bool = False  # Its VMs used a reservation, which is paid for in any case.

    @classmethod
    def of(cls, api: Api, resources: PodResources) -> "Blueprint | None":
        """Refuses a group whose new VMs could cost more than its present ones."""
        if group := resources.group:
            policy = api.get(Policy, group.policy_path) if group.policy_path else None
            drawn = cls(
                properties=api.verbatim(group.template_path)["properties"],
                hosts=resources.hosts,
                is_group=True,
                topology=policy.workload_policy.accelerator_topology or None if policy else None,
                group_id=group.id,
            )
        elif resources.main:
            drawn = cls(properties=_like_instance(api, resources.main.path))
        else:
            return None
        tier = drawn.scheduling.tier
        if tier != "SPOT" and (others := {vm.scheduling.tier for vm in resources.instances} - {tier}):
            raise RequestError(
                f"The VMs of {resources.name} are {min(others)}, but its template now asks for {tier} ones, "
                "so a replacement could cost more.",
                hint="Give the group a template like its VMs, or make a pod with `podctl pod create`.",
            )
        uses = (vm.resource_status.reservation_consumption_info for vm in resources.instances)
        drawn.is_reserved = any(use.consumed_reservation for use in uses)
        return drawn

    def without_notice(self) -> "Blueprint | None":
        """The same without the longer preemption notice, or None if it asks for none."""
        scheduling = dict(self.properties.get("scheduling", {}))
        if scheduling.pop(NOTICE_FIELD, None) is None:
            return None
        return self.model_copy(update={"properties": self.properties | {"scheduling": scheduling}})

    @property
    def scheduling(self) -> Scheduling:
        return Scheduling.model_validate(self.properties.get("scheduling", {}))

    def instance(self, api: Api, owner: Owner) -> Json:
        """Unlike a template, it names its machine type and its disks' types by their zone."""
        body = self._properties_in(owner.zone)
        body["machineType"] = api.in_zone(owner.zone, "machineTypes", body["machineType"])
        for made in (disk["initializeParams"] for disk in body["disks"] if "initializeParams" in disk):
            made["diskType"] = api.in_zone(owner.zone, "diskTypes", made["diskType"])
        if self.scheduling.provisioning_model == "FLEX_START":
            body["params"] = {"requestValidForDuration": {"seconds": str(_SECONDS_IN_THE_QUEUE)}}
        return {**body, "name": owner.pod, "description": owner.description}

    def parts(self, owner: Owner) -> dict[str, Json]:
        """What a group needs first, by collection."""
        common = {"name": owner.part_name, "description": owner.description}
        policy = {"workloadPolicy": {"type": "HIGH_THROUGHPUT", "acceleratorTopology": self.topology}}
        return {
            TEMPLATES: {**common, "properties": self._properties_in(owner.zone)},
            **({POLICIES: common | policy} if self.topology else {}),
        }

    def group(self, api: Api, owner: Owner) -> Json:
        body = {
            "name": owner.pod,
            "description": owner.description,
            "baseInstanceName": owner.pod[:58],
            "instanceTemplate": api.in_region(owner.zone, TEMPLATES, owner.part_name),
            "targetSize": self.hosts,
        }
        of_one_slice = {
            "targetSizePolicy": {"mode": "BULK"},
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
            "resourcePolicies": {"workloadPolicy": api.in_region(owner.zone, POLICIES, owner.part_name)},
        }
        return body | of_one_slice if self.topology else body

    def _properties_in(self, zone: str) -> Json:
        properties = copy.deepcopy(self.properties)
        for network in properties.get("networkInterfaces", ()):
            if subnetwork := network.get("subnetwork"):
                network["subnetwork"] = re.sub(r"\bregions/[^/]+", f"regions/{region_of(zone)}", subnetwork)
        return properties


def _like_instance(api: Api, path: str) -> Json:
    instance = api.verbatim(path)
    items = instance.get("metadata", {}).get("items", ())
    return {
        **_only(instance, *_CHOSEN),
        "machineType": last_part(instance["machineType"]),
        "tags": _only(instance.get("tags", {}), "items"),
        "metadata": {"items": [item for item in items if item["key"] not in _GIVEN_METADATA]},
        "networkInterfaces": [
            {
                **_only(network, "network", "subnetwork", "nicType", "stackType", "queueCount"),
                "accessConfigs": [
                    _only(each, "type", "networkTier") for each in network.get("accessConfigs", ())
                ],
            }
            for network in instance["networkInterfaces"]
        ],
        "disks": [_like_disk(api, disk) for disk in instance["disks"]],
    }


def _like_disk(api: Api, attached: Json) -> Json:
    """One that outlives the instance is attached again. Any other is made anew, as it was at first."""
    like = _only(attached, "boot", "autoDelete", "deviceName", "mode", "interface")
    if not attached.get("autoDelete"):
        return like | _only(attached, "source")
    disk = api.verbatim(attached["source"])
    made = _only(disk, "sourceImage", "sourceSnapshot", "provisionedIops", "provisionedThroughput")
    like["initializeParams"] = {**made, "diskSizeGb": disk["sizeGb"], "diskType": last_part(disk["type"])}
    if key := disk.get("diskEncryptionKey", {}).get("kmsKeyName"):
        like["diskEncryptionKey"] = {"kmsKeyName": key.partition("/cryptoKeyVersions/")[0]}
    return like


def _only(fields: Mapping[str, Any], *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}
