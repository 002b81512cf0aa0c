"""Find what Compute Engine holds under a pod's name, in one zone or in all."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

from podctl.pods.gcp.compute.api import GROUPS, INSTANCES, POLICIES, TEMPLATES, Api
from podctl.pods.gcp.compute.machine_types import chips_of, is_pod_material
from podctl.pods.gcp.compute.ownership import Owner, owner_of, part_prefix
from podctl.pods.gcp.compute.resources import PodResources
from podctl.pods.gcp.compute.schema import Group, Instance, Policy, Resource, Template, path_of
from podctl.pods.gcp.pod import CLOUD_NAME

_BY_COMPUTE_ENGINE = re.compile(r"compute\.instances\.(preempted|deferredDelete)")


def look(api: Api, name: str, zone: str, *, thoroughly: bool = False) -> PodResources:
    """Unless `thoroughly`, a group or an instance comes without podctl's template and policy."""
    if not CLOUD_NAME.fullmatch(name):
        return PodResources(name, zone)
    if not thoroughly and (found := _with_vms(api, name, zone)):
        return found
    owner = Owner(name, zone)
    part_paths = [api.in_region(zone, collection, owner.part_name) for collection in (TEMPLATES, POLICIES)]
    targets = {*part_paths, api.in_zone(zone, GROUPS, name), api.in_zone(zone, INSTANCES, name)}
    # Operations first: what one that has ended has made shows in the later calls.
    is_being_inserted = any(
        not operation.is_done
        and operation.operation_type.endswith("insert")
        and path_of(operation.target_link) in targets
        for scope in (api.in_zone(zone), api.in_region(zone))
        for operation in api.operations(scope, "status != DONE")
    )
    found = _with_vms(api, name, zone) or PodResources(name, zone)
    found.parts = [part for path in part_paths if (part := api.get(Resource, path)) and owner.owns(part)]
    found.is_being_inserted = is_being_inserted
    return found


def survey(api: Api, zone: str | None = None, name: str | None = None) -> list[PodResources]:
    """The project's pods, or those of one name. Only by its name is one VM of a group a pod."""
    if name and not CLOUD_NAME.fullmatch(name):
        return []
    part_names = name and f"{part_prefix(name)}.*"
    groups = api.everywhere(Group, GROUPS, name)  # alone, so that an API that is off costs one call
    with ThreadPoolExecutor(8) as pool:
        asked_instances = pool.submit(api.everywhere, Instance, INSTANCES, name)
        asked_policies = pool.submit(api.everywhere, Policy, POLICIES, part_names)
        templates = api.everywhere(Template, TEMPLATES, part_names)
        instances = list(filter(is_pod_material, asked_instances.result()))
        tpu_templates = {each.path for each in templates if is_pod_material(each.properties)}
        with_tpus = {instance.group_key for instance in instances}
        candidates = [
            each for each in groups if name or each.template_path in tpu_templates or each.key in with_tpus
        ]
        by_group = list(pool.map(lambda group: _of_group(api, group, zone), candidates))
        parts: list[Resource] = [*templates, *asked_policies.result()]
    alone = [_of_instance(instance) for instance in instances if name or not instance.group_key]
    pods = {(each.name, each.zone): each for each in [*alone, *filter(None, by_group)]}
    for part in parts:
        if (owner := owner_of(part)) and part.name == owner.part_name:
            key = owner.pod, owner.zone
            pods.setdefault(key, PodResources(*key)).parts.append(part)
    return [pod for _, pod in sorted(pods.items()) if zone in (None, pod.zone) and name in (None, pod.name)]


def was_taken_away(api: Api, zone: str, machine: int) -> bool | None:
    """Whether Compute Engine ended this VM, and not a person. None if its operations do not say.

    A preempted or expired VM may be deleted without a trace, but for these.
    """
    operations = api.operations(api.in_zone(zone), f"targetId = {machine}")
    kinds = {operation.operation_type for operation in operations if operation.target_id == machine}
    if any(map(_BY_COMPUTE_ENGINE.fullmatch, kinds)):
        return True
    return False if "delete" in kinds else None


def _with_vms(api: Api, name: str, zone: str) -> PodResources | None:
    for path in (api.in_zone(zone, GROUPS, name), api.in_region(zone, GROUPS, name)):
        group = api.get(Group, path)
        if group and zone in (group.zones or [zone]) and (found := _of_group(api, group, zone)):
            return found
    instance = api.get(Instance, api.in_zone(zone, INSTANCES, name))
    return _of_instance(instance) if instance and is_pod_material(instance) else None


def _of_instance(instance: Instance) -> PodResources:
    return PodResources(instance.name, instance.zone, instances=[instance], properties=instance, hosts=1)


def _of_group(api: Api, group: Group, likely_zone: str | None) -> PodResources | None:
    """None if it is no group of TPUs. A regional one is in the zone of its VMs."""
    members = api.members(group)
    instances = sorted(api.instances(members), key=lambda instance: instance.name)
    template = None if instances or not group.template_path else api.get(Template, group.template_path)
    properties = instances[0] if instances else template and template.properties
    if not properties or not is_pod_material(properties):
        return None
    hosts = group.target_size
    if not hosts and group.policy_path and (policy := api.get(Policy, group.policy_path)):
        sides = re.findall(r"\d+", policy.workload_policy.accelerator_topology)
        hosts = math.prod(map(int, sides)) // chips_of(properties.machine_type)
    possible = [likely_zone] if likely_zone in group.zones else group.zones
    zone = instances[0].zone if instances else next(iter(possible), likely_zone)
    return PodResources(group.name, zone or "", group, members, instances, properties, hosts)
