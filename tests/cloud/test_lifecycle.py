"""Creating, waiting for, losing and deleting pods."""

import json

import pytest

from tests.support.cli import wait_for
from tests.support.cloud import NO_CAPACITY, OTHER_PROJECT, PROJECT, ZONE
from trainer.spec.accelerators import parse_accelerator

CREATE = ["pod", "create", "tpu", "--zone", ZONE]
PARENT = f"projects/{PROJECT}/locations/{ZONE}"
WAIT = "until [ -e ../go ]; do /bin/sleep 0.2; done"


def test_a_pod_is_created_as_asked_and_again_alike_after_each_preemption(podctl, cloud, tmp_path):
    (tmp_path / "boot.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\necho up\r\n")
    options = (
        "--spot --service-account robot@example.com --network net --subnetwork sub --startup-script boot.sh"
    )
    # The first answer is lost after the request was queued. With quota for two, a retry could queue another.
    cloud.faults.append(("POST", "queuedResources", 503, "Unavailable.", "after the fact"))
    cloud.quota = 2
    theirs = {"name": f"{PARENT}/queuedResources/theirs", "state": {"state": "SUSPENDED"}}
    cloud.queued[theirs["name"]] = {**theirs, "tpu": {"nodeSpec": [{"nodeId": "theirs"}]}}

    said = podctl(*CREATE, "--accelerator", "v5e-16", "--storage", "gs://b/runs", *options.split())

    node = {
        "acceleratorType": "v5litepod-16",
        "runtimeVersion": "v2-alpha-tpuv5-lite",
        "networkConfig": {"enableExternalIps": True, "network": "net", "subnetwork": "sub"},
        "serviceAccount": {"email": "robot@example.com"},
        "metadata": {"startup-script": "#!/bin/sh\necho up\n"},
    }
    expected = {"spot": {}, "tpu": {"nodeSpec": [{"parent": PARENT, "nodeId": "tpu", "node": node}]}}
    assert "PROVISIONING" in said
    assert "tpu is ready, with 2 workers." in said
    assert "already a pod named 'tpu'" in podctl.fails(2, *CREATE)
    (tmp_path / "boot.sh").unlink()
    for _ in range(2):
        request = cloud.queued[f"{PARENT}/queuedResources/tpu"]
        assert {key: request[key] for key in expected} == expected
        cloud.preempt(cloud.nodes[f"{PARENT}/nodes/tpu"])
        podctl("pod", "create", "tpu")

    assert podctl("exec", "--workers", "1", "echo hi") == "[1] hi\n"
    assert podctl.json("pod", "show", "tpu", "--json")["storage"] == "gs://b/runs"
    assert theirs["name"] in cloud.queued


@pytest.mark.long
def test_launch_waits_for_a_queued_pod_of_two_slices_and_delete_leaves_nothing(podctl, cloud):
    cloud.is_held = True
    podctl(*CREATE, "--accelerator", "v4-16", "--slices", "2", "--internal-ip", "--detach")
    assert "WAITING_FOR_RESOURCES" in podctl.fails(1, "exec", "true")
    line = f"echo $PODCTL_PROCESS_ID/$PODCTL_PROCESS_COUNT $MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES; {WAIT}"
    launch = podctl.spawn("launch", "--name", "job", "--detach", "--", line)
    assert "WAITING_FOR_RESOURCES" in launch.stdout.readline()
    cloud.is_held = False
    assert "Started job." in launch.communicate()[0]
    wait_for(lambda: len(podctl("logs").splitlines()) == 4)

    assert "one slice of a larger pod" in podctl.fails(2, "pod", "delete", "tpu-1", "--yes")
    assert "Pass --yes" in podctl.fails(2, "pod", "delete", "tpu")
    assert len(cloud.nodes) == 2
    podctl("pod", "delete", "tpu", "--yes")

    assert (cloud.nodes, cloud.queued, podctl.json("pod", "ls", "--json")) == ({}, {}, [])
    assert podctl.status("job")["state"] == "stopped"
    assert podctl("logs").splitlines() == ["[0] 0/4 0/2", "[1] 1/4 0/2", "[2] 2/4 1/2", "[3] 3/4 1/2"]
    assert "2 x v4-16" in podctl("pod", "create", "tpu", "--detach")


def test_one_slice_of_a_multislice_is_told_that_it_is_alone(podctl, cloud):
    podctl(*CREATE, "--accelerator", "v4-8", "--slices", "2", "--internal-ip")
    line = "echo $MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES"
    line += " at $MEGASCALE_COORDINATOR_ADDRESS"

    said = podctl("launch", "--pod", "tpu-1", "--", line)

    assert f"[0] 0/1 at {cloud.live_nodes()[1]['networkEndpoints'][0]['ipAddress']}:8081\n" in said


def test_a_run_whose_pod_was_replaced_unseen_counts_as_preempted_and_resumes(podctl, cloud):
    node = cloud.add_node("tpu", workers=1)
    podctl("launch", "--pod", "tpu", "--name", "job", "--detach", "--", f'[ "$AGAIN" ] || {WAIT}')
    cloud.remove_node(node["name"])
    cloud.add_node("tpu", workers=1)

    assert podctl.status("job")["state"] == "preempted"
    assert "job succeeded." in podctl("resume", "job", "--env", "AGAIN=1")


def test_delete_asks_on_a_terminal(podctl, cloud, tmux):
    cloud.add_node("tpu", workers=0)
    command = " ".join([*podctl.command, "pod", "delete", "tpu"])
    tmux.open_terminal("sh", "-c", f"{command}; {command}")
    tmux.wait_to_show("[y/N]")
    tmux.type("Enter")
    wait_for(lambda: tmux.screen().count("[y/N]") == 2)
    assert cloud.nodes
    tmux.type("y", "Enter")
    tmux.wait_to_show("Deleted tpu.")
    assert not cloud.nodes


def test_a_request_that_is_being_provisioned_is_deleted_once_it_can_be(podctl, cloud):
    cloud.is_held = True
    podctl(*CREATE, "--accelerator", "v4-8", "--detach")
    cloud.queued[f"{PARENT}/queuedResources/tpu"]["state"] = {"state": "SUSPENDING"}
    delete = podctl.spawn("pod", "delete", "tpu", "--yes")
    assert "can be deleted only after that" in delete.stdout.readline()
    cloud.queued[f"{PARENT}/queuedResources/tpu"]["state"] = {"state": "SUSPENDED"}

    assert "Deleted tpu." in delete.communicate()[0]
    assert cloud.queued == {}


def test_quota_and_capacity_errors_say_what_to_do_and_leave_no_request(here, cloud):
    cloud.quota = 0
    said = here.fails(1, *CREATE, "--accelerator", "v4-8")
    assert "exhausted" in said
    assert "hold quota until they are deleted" in said
    assert cloud.count("POST") == 1

    cloud.quota, cloud.failure = 1, NO_CAPACITY
    said = here.fails(1, *CREATE, "--accelerator", "v4-8")
    assert "no more capacity" in said
    assert "another zone" in said
    assert (cloud.queued, here.json("pod", "ls", "--json")) == ({}, [])


def test_the_address_quota_has_its_own_advice_and_the_advice_works(here, cloud):
    cloud.address_quota = 1
    said = here.fails(1, *CREATE, "--accelerator", "v4-16")
    for advice in ("--internal-ip --iap", "Private Google Access", "roles/iap.tunnelResourceAccessor"):
        assert advice in said
    assert "Preempted" not in said
    assert cloud.queued == {}

    # The second time, with another accelerator, it is still as private as it was asked to be.
    for options in (["--internal-ip", "--iap"], ["--accelerator", "v4-32"]):
        here("pod", "create", "tpu", *options)
        (node,) = cloud.nodes.values()
        assert not any("accessConfig" in endpoint for endpoint in node["networkEndpoints"])
        assert "start-iap-tunnel" in here.json("pod", "show", "tpu", "--json")["workers"][0]["proxy_command"]
        here("pod", "delete", "tpu", "--yes")


def test_a_reservation_is_asked_for_and_kept_until_spot_takes_its_place(here, cloud):
    shared = f"projects/host/locations/{ZONE}/reservations/shared"
    for options, expected in [
        (["--accelerator", "v4-8", "--reserved"], {"reservationName": f"{PARENT}/reservations/-"}),
        (["--reservation", "ours"], {"reservationName": f"{PARENT}/reservations/ours"}),
        ([], {"reservationName": f"{PARENT}/reservations/ours"}),
        (["--spot"], {"spot": {}}),
        (["--reservation", shared], {"reservationName": shared}),
    ]:
        here(*CREATE, *options, "--detach")
        request = cloud.queued.pop(f"{PARENT}/queuedResources/tpu")
        assert {key: request[key] for key in request.keys() - {"name", "state", "tpu"}} == expected


def test_a_failed_multislice_shows_its_cause_and_keeps_its_live_slice_until_it_is_deleted(here, cloud):
    cloud.failure, cloud.slices_before_failure = NO_CAPACITY, 1

    answers = [
        here.fails(1, *CREATE, "--accelerator", "v4-8", "--slices", "2"),
        here.fails(1, "exec", "true"),
        here.fails(2, *CREATE),
        here.fails(2, "pod", "delete", "tpu"),
        here("pod", "ls"),
    ]

    for said in map(" ".join, map(str.split, answers)):
        assert "no more capacity" in said
        assert "1 of its 2 slices is READY, and billed: tpu-0." in said
    assert here.json("pod", "ls", "--json")[0]["state"] == "FAILED"
    assert cloud.count("DELETE") == 0
    here("pod", "delete", "tpu", "--yes")
    assert (cloud.nodes, cloud.queued) == ({}, {})


@pytest.mark.parametrize("state", [None, "PREEMPTED"])
def test_a_multislice_that_is_being_repaired_is_left_alone_and_waited_for(podctl, cloud, state):
    podctl(*CREATE, "--accelerator", "v4-8", "--slices", "2")
    lost = cloud.nodes[f"{PARENT}/nodes/tpu-1"]
    if state:
        cloud.preempt(lost, state, "ACTIVE")
    else:
        cloud.remove_node(lost["name"])

    assert "replacing a lost slice" in podctl.fails(1, "exec", "true")
    assert "it is REPAIRING" in podctl.fails(2, *CREATE)
    launch = podctl.spawn("launch", "--name", "job", "--", "true")
    assert "REPAIRING" in launch.stdout.readline()
    cloud.add_node("tpu-1", "v4-8", workers=1, multisliceNode=True, queuedResource=lost["queuedResource"])

    assert "job succeeded." in launch.communicate()[0]
    assert cloud.count("DELETE") == 0


def test_deleting_a_pod_does_not_touch_a_run_on_its_namesake_in_another_project(podctl, cloud):
    podctl(*CREATE, "--accelerator", "v4-8")
    podctl("launch", "--name", "job", "--detach", "--", WAIT)
    ours = dict(cloud.nodes)
    cloud.add_node("tpu", workers=0, project=OTHER_PROJECT, state="PREEMPTED")

    assert "already a pod" in podctl.fails(2, *CREATE, "--project", OTHER_PROJECT)
    podctl("pod", "delete", "tpu", "--project", OTHER_PROJECT, "--yes")

    assert (cloud.nodes, podctl.status("job")["state"]) == (ours, "running")
    assert podctl.json("pod", "ls", "--offline", "--json")[0]["project"] == PROJECT


def test_wrong_requests_reach_no_queue(here, cloud):
    for arguments, expected in [
        ([*CREATE, "--accelerator", "tpu7x-8", "--api", "cloud"], "does not offer tpu7x"),
        ([*CREATE, "--accelerator", "v4-7"], "not a TPU accelerator"),
        ([*CREATE, "--accelerator", "v3-8", "--slices", "2"], "Multislice needs TPU v4 or later"),
        ([*CREATE, "--accelerator", "v4-8", "--spot", "--reserved"], "cannot use a reservation"),
        ([*CREATE, "--accelerator", "v4-8", "--reservation", "a/b"], "not the name of a reservation"),
        (CREATE, "Say which accelerator"),
        (["pod", "create", "tpu", "--accelerator", "v4-8"], "Say which zone"),
        (["pod", "create", "My.Pod", "--accelerator", "v4-8", "--zone", ZONE], "name of a Cloud TPU"),
    ]:
        assert expected in here.fails(2, *arguments)
    assert cloud.count("POST") == 0


def test_all_sixteen_workers_are_staged_started_and_watched_until_the_pod_is_preempted(
    podctl, cloud, tmp_path
):
    node = cloud.add_node("my-v3-128", "v3-128", workers=16)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/light.py").write_text(
        "import json, os, time\n"
        "with open(os.environ['PODCTL_EVENTS'], 'a') as file:\n"
        "    print(json.dumps({'event': 'step', 'step': 1 + int(os.environ['PODCTL_WORKER'])}), file=file)\n"
        "print(os.environ['PODCTL_COORDINATOR'])\n"
        "time.sleep(600)\n"
    )
    launch = podctl.spawn(
        "launch", "--pod", "my-v3-128", "--name", "job", "--code", "code", "--", "python3", "light.py"
    )
    coordinators = [
        line.split()[1]
        for _, line in zip(range(16), (line for line in launch.stdout if line[0] == "["), strict=False)
    ]

    status = json.loads(podctl("status", "--json"))

    assert {address.partition(":")[0] for address in coordinators} == {
        node["networkEndpoints"][0]["ipAddress"]
    }
    assert [(worker["state"], worker["step"]) for worker in status["workers"]] == [
        ("running", n + 1) for n in range(16)
    ]
    assert len({worker["pid"] for worker in status["workers"]}) == 16
    cloud.preempt(node)
    assert "job was preempted" in launch.communicate()[1]
    assert launch.returncode == 1
    assert podctl.status("job")["state"] == "preempted"
    assert "is PREEMPTED" in podctl.fails(1, "resume", "job")


@pytest.mark.parametrize(
    ("name", "devices", "hosts", "topology", "gibibytes", "teraflops"),
    [
        ("v2-32", 32, 4, "4x4", 8, 736),
        ("v3-8", 8, 1, "2x2", 16, 492),
        ("v3-128", 128, 16, "8x8", 16, 7872),
        ("v4-64", 32, 8, "2x4x4", 32, 8800),
        ("v5litepod-8", 8, 1, "2x4", 16, 1576),
        ("v5p-128", 64, 16, "4x4x4", 95, 29376),
        ("v6e-16", 16, 4, "4x4", 32, 14688),
        ("tpu7x-32", 32, 4, "2x2x4", 96, 36912),
    ],
)
def test_the_accelerator_table(name, devices, hosts, topology, gibibytes, teraflops):
    found = parse_accelerator(name)
    assert (found.devices, found.hosts, found.topology) == (devices, hosts, topology)
    assert (found.hbm_bytes_per_device, found.peak_flops) == (gibibytes << 30, teraflops * 1e12)
