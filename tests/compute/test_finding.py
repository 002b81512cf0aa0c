"""From a bare name to the logged-in VMs of an instance or a group."""

import getpass
import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.pods.gcp.compute.pod import stable_worker_order
from tests.support.cloud import OTHER_ZONE, PROJECT, ZONE, ZONE_WITHOUT_TPUS, error_reply
from tests.support.compute import metadata_of, properties
from tests.support.gcloud import require_tokens, stand_in_gcloud, write_default_credentials
from tests.support.openssh import make_key
from tests.support.web import as_json

USER = getpass.getuser()


def reached(podctl, pod, *options, **variables):
    answers = podctl.json("exec", "--pod", pod, *options, "--json", "--", "echo $SSH_CONNECTION", **variables)
    return [answer["stdout"].split()[2] for answer in answers]


def external(instances):
    return [each["networkInterfaces"][0]["accessConfigs"][0]["natIP"] for each in instances]


def listed(in_process, *fields, options=()):
    status, output, notes = in_process("pod", "ls", "--json", *options)
    assert status == 0, notes
    return [tuple(map(pod.get, fields)) for pod in json.loads(output)], notes


@pytest.mark.parametrize("is_regional", [False, True])
def test_a_group_is_found_in_any_zone_and_each_vm_gets_the_key_beside_the_others(
    podctl, cloud, compute, is_regional
):
    items = [{"key": "ssh-keys", "value": "colleague:ssh-ed25519 AAAA colleague"}]
    given = properties(metadata={"items": items})
    group = compute.add_group("tpu", OTHER_ZONE, given, "2x2x4", 4, is_regional)
    compute.add_instance("tpu-vm-namesake", OTHER_ZONE)
    vms = compute.instances_of(group)

    def change_in_between(call):
        if f"{vms[0]['name']}/setMetadata" in call.path and "late" not in metadata_of(vms[0]):
            compute.set_metadata(vms[0], [*vms[0]["metadata"]["items"], {"key": "late", "value": "1"}])

    cloud.fault = change_in_between

    assert reached(podctl, "tpu") == external(vms)

    key = " ".join(cloud.key.with_suffix(".pub").read_text().split()[:2])
    assert {metadata_of(vm)["ssh-keys"] for vm in vms} == {f"{items[0]['value']}\n{USER}:{key} {USER}"}
    assert metadata_of(vms[0])["late"] == "1"
    cloud.calls.clear()
    assert reached(podctl, "tpu") == external(vms)
    assert not any(path.startswith("/v2") or "aggregated" in path for _, path in cloud.calls)
    shown = podctl.json("pod", "show", "tpu", "--json")
    assert (shown["kind"], shown["zone"], shown["accelerator"]) == ("compute", OTHER_ZONE, "tpu7x-32")


def test_a_cloud_tpu_of_the_name_comes_first_and_the_instance_once_that_is_gone(run, cloud, compute):
    node, _ = cloud.add_node("tpu", workers=1), compute.add_instance("tpu", OTHER_ZONE)
    run("pod", "add", "tpu")
    assert json.loads(run("pod", "show", "tpu", "--json"))["kind"] == "cloud"

    cloud.remove_node(node["name"])

    assert "tpu is now a `compute` pod" in run("pod", "add", "tpu")
    assert json.loads(run("pod", "show", "tpu", "--json"))["zone"] == OTHER_ZONE


def test_a_fault_of_the_cloud_tpu_api_does_not_hand_the_name_to_an_instance(run, cloud, compute):
    compute.add_instance("tpu", ZONE)
    cloud.fault = lambda call: error_reply(503, "Unavailable.") if call.path.startswith("/v2") else None

    assert "Unavailable" in run("pod", "show", "tpu", status=1)


def test_ls_shows_both_kinds_and_no_other_vms(run, in_process, cloud, compute):
    cloud.add_node("b-node", workers=1)
    compute.add_instance("a-alone", OTHER_ZONE, properties("ct6e-standard-8t"))
    compute.add_instance("a-newer", ZONE, properties("tpu9q-standard-2t"))
    compute.add_group("c-zonal", ZONE, properties("ct5p-hightpu-4t"))
    compute.add_group("d-regional", ZONE, properties("ct6e-standard-4t"), "4x4", 0, is_regional=True)
    compute.add_group("e-apart", ZONE, properties("ct6e-standard-1t"), None, 3)
    compute.preempt(compute.add_group("f-spot", ZONE, properties(model="SPOT")))
    compute.add_instance("web", ZONE, properties("n2-standard-8"))
    compute.add_group("webs", ZONE, properties("n2-standard-8"), None, 1)
    compute.add_group("gke-pool", ZONE, properties(labels={"goog-gke-node": ""}))
    cloud.faults.append(("GET", "aggregated/instances", 403, "Rate Limit Exceeded", "rateLimitExceeded"))

    rows, notes = listed(in_process, "name", "kind", "state", "accelerator", "slices", "size")

    assert rows == [
        ("a-alone", "compute", "READY", "v6e-8", 1, 1),
        ("a-newer", "compute", "READY", None, 1, 1),
        ("b-node", "cloud", "READY", "v3-32", 1, 1),
        ("c-zonal", "compute", "READY", "v5p-16", 1, 2),
        ("d-regional", "compute", "STOPPED", "v6e-16", 1, 4),
        ("e-apart", "compute", "READY", "v6e-1", 3, 3),
        ("f-spot", "compute", "PREEMPTED", "tpu7x-16", 1, 2),
    ]
    assert (notes, list(cloud.faults)) == ("", [])
    assert listed(in_process, "name", options=["--zone", OTHER_ZONE])[0] == [("a-alone",)]
    for name in ("web", "webs", "gke-pool"):
        assert "no pod named" in run("pod", "delete", name, "--yes", "--zone", ZONE, status=2)


@pytest.mark.parametrize(("off", "kind"), [("Cloud TPU API", "compute"), ("Compute Engine API", "cloud")])
def test_a_project_with_one_of_the_apis_works(run, in_process, cloud, compute, off, kind):
    cloud.disabled_apis = {off}

    run("pod", "create", "tpu", "--accelerator", "v5p-8", "--zone", ZONE, "--api", kind)
    run("pod", "rm", "tpu")

    assert "[0] hi" in run("exec", "--pod", "tpu", "echo hi")
    for options in ([], ["--zone", ZONE]):
        assert listed(in_process, "name", "kind", options=options) == ([("tpu", kind)], "")
    assert f"here or in the project {PROJECT}" in run("pod", "show", "other", status=2)
    if kind == "compute":
        assert "--api compute" in run(
            "pod", "create", "new", "--accelerator", "v6e-4", "--zone", ZONE, status=2
        )
    run("pod", "delete", "tpu", "--yes")
    cloud.disabled_apis = {"Cloud TPU API", "Compute Engine API"}
    assert "has not been used" in run("pod", "show", "other", status=2)
    assert "has not been used" in run("pod", "ls", "--zone", ZONE, status=2)


def test_an_account_or_a_zone_that_one_api_refuses_still_has_the_others_pods(run, in_process, cloud, compute):
    compute.add_instance("far", ZONE_WITHOUT_TPUS)
    assert "READY" in run("pod", "show", "far", "--zone", ZONE_WITHOUT_TPUS)
    cloud.add_node("node", workers=1)
    denial = error_reply(403, "Required 'compute.instanceGroupManagers.list' permission", "forbidden")
    cloud.fault = lambda call: denial if call.path.startswith("/compute") else None

    rows, notes = listed(in_process, "name", options=["--zone", ZONE])

    assert rows == [("node",)]
    assert "compute.instanceGroupManagers.list" in notes


def test_both_apis_get_the_same_token(podctl, cloud, compute):
    compute.add_instance("tpu", ZONE)
    require_tokens(podctl, cloud, "of-gcloud")
    stand_in_gcloud(podctl, "echo of-gcloud")

    assert podctl("exec", "--pod", "tpu", "echo hi") == "[0] hi\n"
    assert set(cloud.callers) == {"of-gcloud"}


def test_os_login_and_iap(podctl, cloud, compute, hosts):
    cloud.project_metadata["enable-oslogin"] = "TRUE"
    podctl("pod", "create", "tpu", "--accelerator", "tpu7x-16", "--zone", ZONE, "--iap", "--internal-ip")
    vms, gate = compute.running(), hosts.server(None)
    addresses = {vm["name"]: vm["networkInterfaces"][0]["networkIP"] for vm in vms}
    cases = "".join(f"{name}) to={address};; " for name, address in addresses.items())
    ssh = f"ssh -F /dev/null -i {hosts.key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
    calls = stand_in_gcloud(podctl, f'case $3 in {cases}esac; exec {ssh} -W "$to:$4" ssh://{gate.host}')

    assert reached(podctl, "tpu", USER="laptop", LOGNAME="laptop") == list(addresses.values())

    assert sorted(calls.read_text().splitlines()) == [
        f"compute start-iap-tunnel {name} {cloud.port} --listen-on-stdin "
        f"--quiet --verbosity=warning --project={PROJECT} --zone={ZONE}"
        for name in addresses
    ]
    assert not any(
        "ssh-keys" in metadata_of(vm) or "accessConfigs" in vm["networkInterfaces"][0] for vm in vms
    )


def test_a_changed_host_key_is_accepted_only_once_the_vm_has_published_it(run, compute):
    run("pod", "create", "tpu", "--accelerator", "tpu7x-8", "--zone", ZONE)
    run("exec", "true")
    (server,) = compute.servers_of(compute.running())
    server.stop()
    make_key(server.host_key)
    server.start()

    assert "which Google Cloud does not publish" in run("exec", "true", status=1)
    compute.publish_host_key(*compute.running())
    assert "vouches for" in run("exec", "true")


def test_workers_keep_their_numbers_when_another_vm_of_the_group_is_replaced(podctl, compute):
    group = compute.add_group("tpu", ZONE, properties("ct6e-standard-1t"), None, 3)
    first, second, third = compute.instances_of(group)
    assert reached(podctl, "tpu") == external([first, second, third])

    compute.replace_member(group, third)

    new = compute.instances_of(group)[0]  # Its name comes first.
    assert reached(podctl, "tpu") == external([first, second, new])


@given(st.lists(st.sampled_from("abcdefgh"), unique=True), st.lists(st.sampled_from("abcdefgh"), unique=True))
def test_any_change_of_vms_leaves_the_others_their_numbers(earlier, names):
    numbered = stable_worker_order(earlier, names)

    assert sorted(numbered) == sorted(names)
    assert all(numbered[n] == name for n, name in enumerate(earlier[: len(names)]) if name in names)
    assert stable_worker_order(earlier, names[::-1]) == stable_worker_order(numbered, names) == numbered


@pytest.mark.parametrize(
    ("slice_state", "status", "expected"),
    [
        ("ACTIVE_DEGRADED", "RUNNING", "READY"),
        ("A_STATE_OF_THE_FUTURE", "RUNNING", "READY"),
        (77, "RUNNING", "READY"),
        ("ACTIVATING", "RUNNING", "PROVISIONING"),
        ("ACTIVE", 77, "PROVISIONING"),
        ("REACTIVATING", "TERMINATED", "REPAIRING"),
        ("ACTIVE", "REPAIRING", "REPAIRING"),
        ("INCOMPLETE", "TERMINATED", "INCOMPLETE"),
        ("FAILED", "TERMINATED", "FAILED"),
    ],
)
def test_a_groups_state_comes_from_its_slice_and_its_vms_whatever_their_values(
    run, cloud, compute, slice_state, status, expected
):
    compute.add_group("tpu", ZONE)

    def altered(call):
        code, _, body = cloud.answer(call)
        text = body.decode().replace('"ACTIVE"', json.dumps(slice_state))
        return as_json(json.loads(text.replace('"RUNNING"', json.dumps(status), 1)), code)

    cloud.fault = altered

    assert json.loads(run("pod", "show", "tpu", "--json"))["state"] == expected


def test_a_pod_of_another_kind_imports_nothing_of_compute_engine(podctl, cloud):
    cloud.add_node("tpu", workers=1)
    for pod, allowed in (("local", []), ("tpu", ["tpu_api"])):
        command = [sys.executable, "-v", "-m", "podctl", "pod", "show", pod]
        said = subprocess.run(
            command, env=podctl.variables, capture_output=True, text=True, check=True
        ).stderr

        assert [
            kind for kind in ("tpu_api", "compute") if f"import 'podctl.pods.gcp.{kind}" in said
        ] == allowed


def test_commands_share_one_reading_of_each_vms_guest_attributes(run, cloud, monkeypatch):
    """Compute Engine allows ten a minute."""
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    run("pod", "create", "tpu", "--accelerator", "tpu7x-16", "--zone", ZONE)

    for _ in range(11):
        run("pod", "show", "tpu")

    assert cloud.count("GET", "getGuestAttributes") == 2


def test_a_passing_fault_is_retried_and_is_not_taken_for_a_project_without_os_login(run, cloud):
    cloud.add_node("tpu", workers=1)
    cloud.project_metadata["enable-oslogin"] = "TRUE"
    cloud.faults.append(("GET", "/nodes", 408, "The request took too long."))
    assert "READY" in run("pod", "ls", "--zone", ZONE)
    cloud.fault = lambda call: error_reply(503, "Unavailable.") if call.path.endswith(PROJECT) else None

    assert "Unavailable" in run("exec", "--pod", "tpu", "true", status=1)
    assert cloud.count("PATCH") == 0


def test_an_outage_of_the_token_service_is_no_lack_of_a_login(run, podctl, cloud, monkeypatch):
    write_default_credentials(cloud, "robot@example.com")
    require_tokens(podctl, cloud, "of-robot@example.com")
    monkeypatch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=lambda _: None))
    cloud.fault = lambda call: (
        as_json({"error": "temporarily_unavailable"}, 503) if call.path == "/token" else None
    )

    assert "Google Cloud did not answer" in run("pod", "show", "tpu", "--zone", ZONE, status=1)


def test_a_node_whose_repair_has_failed_is_not_waited_for(run, cloud):
    cloud.add_node("tpu", workers=1, state="UNKNOWN")

    def refuse_a_wait(_):
        return error_reply(400, "It has been asked too often.") if len(cloud.calls) > 50 else None

    cloud.fault = refuse_a_wait

    said = run("launch", "--pod", "tpu", "--", "true", status=1)

    assert "is UNKNOWN" in said
    assert "after a failed repair" in said
