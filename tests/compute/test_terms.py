"""A replacement never costs more than the pod that it replaces, in either API."""

import pytest

from podctl.pods.kind import RecoveryRequest
from podctl.pods.reference import PodRef
from podctl.pods.registry import recovery_for
from tests.support.cloud import OTHER_ZONE, PROJECT, ZONE, error_reply
from tests.support.compute import properties
from trainer.spec.errors import RequestError

PARENT = f"projects/{PROJECT}/locations/{ZONE}"
SPOT, ANY_RESERVATION = {"spot": {}}, {"reservationName": f"{PARENT}/reservations/-"}


@pytest.fixture
def recovery(run, cloud, tmp_path):
    """What a watcher with --recreate has, for the pod `tpu`."""

    def make(machines=(), fallback_zones=()):
        run("pod", "show", "tpu", "--zone", ZONE, status=None)
        request = RecoveryRequest(
            "job", "0123abcd", tmp_path, list(machines), True, [ZONE], list(fallback_zones), 600
        )
        return recovery_for(PodRef("tpu", ZONE, PROJECT, "cloud" if cloud.nodes else "compute"), request)

    return make


def add_queued_node(cloud, alpha_fields, **fields):
    """As gcloud's alpha commands make one. In v2, nothing of its request tells its terms."""
    path = f"{PARENT}/queuedResources/tpu"
    spec = {"nodeId": "tpu", "node": {"acceleratorType": "v4-8"}}
    cloud.queued[path] = {"name": path, "state": {"state": "ACTIVE"}, "tpu": {"nodeSpec": [spec]}}
    cloud.alpha_fields[path] = alpha_fields
    return cloud.add_node("tpu", "v4-8", 1, queuedResource=path, **fields)


def terms_of_replacement(cloud, watching, node):
    watching.prepare()
    cloud.preempt(node)
    watching.ready_pod(lambda *_: None)
    (request,) = cloud.queued.values()
    return {key: request[key] for key in request.keys() - {"name", "state", "tpu"}}


@pytest.mark.parametrize(
    ("alpha_fields", "scheduling", "terms"),
    [
        ({"bestEffort": {}}, {"preemptible": True}, SPOT),
        ({"bestEffort": {}}, {}, SPOT),
        ({"provisioningModel": "SPOT"}, {}, SPOT),
        ({"guaranteed": {"reserved": True}}, {}, ANY_RESERVATION),
        ({}, {"reserved": True}, ANY_RESERVATION),
        ({"provisioningModel": "STANDARD"}, {}, {}),
    ],
)
def test_terms_that_only_the_alpha_api_shows_are_kept(cloud, recovery, alpha_fields, scheduling, terms):
    node = add_queued_node(cloud, alpha_fields, schedulingConfig=scheduling)

    assert terms_of_replacement(cloud, recovery(), node) == terms


@pytest.mark.parametrize("is_readable", [True, False])
def test_terms_that_cannot_be_kept_or_read_are_refused_before_anything_is_deleted(
    cloud, recovery, is_readable
):
    node = add_queued_node(cloud, {"provisioningModel": "FLEX_START"})
    if not is_readable:
        cloud.fault = lambda call: error_reply(403, "Not for you.") if "v2alpha1" in call.path else None
    watching = recovery()

    with pytest.raises(RequestError, match="cost more"):
        watching.prepare()
    cloud.preempt(node)
    with pytest.raises(RequestError, match="cost more"):
        watching.ready_pod(lambda *_: None)
    assert cloud.count("DELETE") + cloud.count("POST", "queuedResources") == 0


def test_the_order_of_an_earlier_namesake_does_not_set_the_terms(run, cloud, compute, recovery):
    run("pod", "create", "tpu", "--zone", ZONE, "--accelerator", "v4-8")
    cloud.remove_node(*cloud.nodes)
    cloud.queued.clear()
    node = cloud.add_node("tpu", "v4-8", 1, schedulingConfig={"spot": True})

    assert terms_of_replacement(cloud, recovery(), node) == SPOT


def test_a_preempted_instance_is_not_replaced_from_an_on_demand_order(run, compute, recovery):
    run("pod", "create", "tpu", "--zone", ZONE, "--accelerator", "tpu7x-8")
    compute.delete_as_owner(*compute.running())
    spot = compute.add_instance("tpu", ZONE, properties(model="SPOT"))
    compute.preempt(spot)

    with pytest.raises(RequestError, match="Nothing is left of tpu"):
        recovery([int(spot["id"])]).ready_pod(lambda *_: None)
    assert compute.leftovers() == []


def test_a_spot_group_whose_template_has_become_on_demand_is_refused(compute, recovery):
    compute.add_group("tpu", ZONE, properties(model="SPOT"))
    (template,) = compute.all("instanceTemplates")
    template["properties"] = properties()

    with pytest.raises(RequestError, match="are SPOT, but its template now asks for STANDARD"):
        recovery().prepare()


def test_a_vm_that_happens_to_use_a_reservation_gets_no_fallback_zone(compute, recovery):
    used = {"consumedReservation": f"projects/{PROJECT}/zones/{ZONE}/reservations/ours"}
    compute.add_instance("tpu", ZONE)["resourceStatus"] = {"reservationConsumptionInfo": used}

    recovery().prepare()
    with pytest.raises(RequestError, match="billed on demand"):
        recovery(fallback_zones=[OTHER_ZONE]).prepare()
