"""From a bare name to logged-in workers."""

import getpass
import json
import os
import sys

import pytest

from tests.support.cli import wait_for
from tests.support.cloud import OTHER_ZONE, PROJECT, ZONE, ZONE_WITHOUT_TPUS
from tests.support.gcloud import require_tokens, stand_in_gcloud
from tests.support.openssh import free_port, make_key
from tests.support.web import as_json

USER = getpass.getuser()


def addresses_reached(podctl, pod, *options):
    answers = podctl.json("exec", "--pod", pod, *options, "--json", "--", "echo $SSH_CONNECTION")
    return [answer["stdout"].split()[2] for answer in answers]


def external(node):
    return [endpoint["accessConfig"]["externalIp"] for endpoint in node["networkEndpoints"]]


def internal(node):
    return [endpoint["ipAddress"] for endpoint in node["networkEndpoints"]]


def test_a_bare_name_is_found_in_any_zone_and_the_key_is_added_beside_the_others(podctl, cloud):
    cloud.key.unlink()
    cloud.key.with_suffix(".pub").unlink()
    for name in ("a", "b", "c"):  # so that ours is not on the first page
        cloud.add_node(name, workers=0)
    others = {"ssh-keys": "colleague:ssh-ed25519 AAAA colleague\n", "startup-script": "echo hi"}
    node = cloud.add_node("my-v3-32", zone=OTHER_ZONE, metadata=dict(others))
    cloud.faults.append(("PATCH", "my-v3-32", 409, "Another operation is in progress."))

    assert addresses_reached(podctl, "my-v3-32") == external(node)

    key = " ".join(cloud.key.with_suffix(".pub").read_text().split()[:2])
    assert node["metadata"] == {**others, "ssh-keys": f"{others['ssh-keys']}{USER}:{key} {USER}"}
    stored = "".join(path.read_text() for path in (podctl.home / "pods/my-v3-32").iterdir())
    assert OTHER_ZONE in stored
    assert "127." not in stored

    cloud.calls.clear()
    addresses_reached(podctl, "my-v3-32")
    assert sorted(cloud.calls) == [
        ("GET", f"/compute/v1/projects/{PROJECT}"),
        ("GET", f"/v2/{node['name']}"),
        ("POST", f"/v2/{node['name']}:getGuestAttributes"),
    ]


def test_a_key_that_the_project_has_is_not_published_again(podctl, cloud):
    cloud.project_metadata["ssh-keys"] = f"{USER}:{cloud.key.with_suffix('.pub').read_text()}"
    node = cloud.add_node("tpu", networkConfigs=[{}, {}])
    expected = external(node)
    node["networkEndpoints"] = [
        each for first in node["networkEndpoints"] for each in (first, {"ipAddress": "127.9.9.9"})
    ]

    assert addresses_reached(podctl, "tpu") == expected
    assert cloud.count("PATCH") == 0


@pytest.mark.long
def test_os_login_gives_the_user_and_a_key_that_is_accepted_late_is_waited_for(podctl, cloud):
    cloud.project_metadata["enable-oslogin"], cloud.key_delay = "TRUE", 20
    cloud.add_node("tpu")

    result = podctl.attempt("exec", "--pod", "tpu", "--", "echo $USER", USER="laptop", LOGNAME="laptop")

    assert sorted(result.stdout.splitlines()) == [f"[0] {USER}", f"[1] {USER}"]
    assert result.stderr.count("Waiting for the workers to accept your SSH key") == 1
    podctl("exec", "--", "true")
    assert (cloud.count("PATCH"), len(cloud.os_login_keys)) == (0, 1)


def test_a_new_host_key_is_accepted_only_from_a_new_node_in_attach_too(podctl, cloud, tmux):
    node = cloud.add_node("tpu", place=200)
    podctl("attach", "tpu", ZONE, "--detach")
    (_, second) = cloud.servers[node["name"]]
    second.stop()
    make_key(second.host_key)
    second.start()
    wait_for(lambda: tmux.panes("podctl-tpu", "#{pane_dead}") == ["0", "1"])

    assert "host key has changed" in podctl.fails(1, "exec", "--", "true")
    assert "host key has changed" in podctl.fails(1, "attach", "--detach")

    cloud.remove_node(node["name"])
    again = cloud.add_node("tpu", place=200)
    podctl("attach", "--detach")
    assert tmux.panes("podctl-tpu", "#{pane_dead} #{@podctl-connected}") == ["0 1", "0 1"]
    assert addresses_reached(podctl, "tpu") == external(again) == external(node)


def test_a_rebuilt_vms_host_key_is_accepted_only_if_the_api_publishes_it_for_that_worker(podctl, cloud):
    node = cloud.add_node("tpu")
    podctl("exec", "--pod", "tpu", "true")
    (_, second), published = cloud.servers[node["name"]], cloud.published_keys
    second.stop()
    make_key(second.host_key)
    second.start()
    pinned = (podctl.home / "pods/tpu/known_hosts").read_text()

    assert "which Google Cloud does not publish" in podctl.fails(1, "exec", "true")
    cloud.publish_host_keys(node["name"])
    right = published[node["name"]]
    for wrong in (right[::-1], right[1:]):
        published[node["name"]] = wrong
        assert "host key has changed" in podctl.fails(1, "exec", "true")
    published[node["name"]], cloud.has_guest_attributes = right, False
    assert "host key has changed" in podctl.fails(1, "exec", "true")
    assert (podctl.home / "pods/tpu/known_hosts").read_text() == pinned

    cloud.has_guest_attributes = True
    assert addresses_reached(podctl, "tpu") == external(node)
    lines = (podctl.home / "pods/tpu/known_hosts").read_text().splitlines()
    assert [line.split()[1:] for line in sorted(lines)] == right


def test_internal_addresses_a_jump_host_and_iap(podctl, cloud, hosts):
    private, node = cloud.add_node("private", external=False), cloud.add_node("tpu")
    assert addresses_reached(podctl, "private") == internal(private)

    gate = hosts.server(None)
    with (cloud.home / "ssh_config").open("a") as file:
        file.write(
            f"Host *\n IdentityFile {hosts.key}\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n"
        )
    podctl("pod", "add", "tpu", "--jump", gate.host)
    assert addresses_reached(podctl, "tpu") == internal(node)
    assert "Accepted publickey" in (gate.folder / "log").read_text()

    # The stand-in turns the instance's name into its address, as the real tunnel does. It has no alpha.
    prefix = internal(node)[0].rpartition(".")[0]
    calls = stand_in_gcloud(
        podctl,
        '[ "$1" != alpha ] || { echo "Do you want to continue (Y/n)?" >&2; exec cat > /dev/null; }\n'
        f'exec ssh -F {cloud.home}/ssh_config -W "{prefix}.$((${{3##*-}} + 1)):$4" ssh://{gate.host}',
    )
    podctl("pod", "add", "tpu", "--tunnel-through-iap")
    os.utime(podctl.home / "pods/tpu/key-published", (0, 0))  # Nothing is kept while a key is new.
    assert addresses_reached(podctl, "tpu") == internal(node)
    assert sorted(calls.read_text().splitlines()) == [
        f"compute start-iap-tunnel t1v-n-{node['id']}-w-{n} {cloud.port} --listen-on-stdin "
        f"--quiet --verbosity=warning --project={PROJECT} --zone={ZONE}"
        for n in range(2)
    ]

    stand_in_gcloud(podctl, "echo \"ERROR: Error while connecting [4033: 'not authorized'].\" >&2; exit 1")
    assert addresses_reached(podctl, "tpu") == internal(node)  # over the tunnels that were kept
    podctl.variables["CLOUDSDK_CORE_ACCOUNT"] = "another@example.com"
    assert "4033: 'not authorized'" in podctl.fails(1, "exec", "true")
    cloud.has_guest_attributes = False
    assert "compute.disableGuestAttributesAccess" in podctl.fails(2, "exec", "true")


@pytest.mark.parametrize("knows_every_zone", [True, False])
def test_a_default_zone_without_tpus_does_not_end_the_search(podctl, here, cloud, knows_every_zone):
    cloud.knows_every_zone = knows_every_zone
    cloud.add_node("tpu", workers=1, zone=OTHER_ZONE)
    podctl.variables["CLOUDSDK_COMPUTE_ZONE"] = ZONE_WITHOUT_TPUS

    assert here.json("pod", "show", "tpu", "--json")["zone"] == OTHER_ZONE
    assert f"here or in the project {PROJECT}" in here.fails(2, "pod", "show", "other")
    assert "That zone has no TPUs" in here.fails(2, "pod", "create", "other", "--accelerator", "v4-8")


def test_an_account_that_may_list_no_zone_is_not_told_that_there_are_no_pods(here, cloud):
    denied = {"error": {"code": 403, "message": "Permission 'tpu.nodes.list' denied."}}
    cloud.fault = lambda call: as_json(denied, 403) if "/locations/" in call.path else None

    assert "'tpu.nodes.list' denied" in here.fails(2, "pod", "show", "tpu")


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, b"<html>Sign in to this network</html>", "is not Google Cloud's JSON"),
        (407, b"<html>Who are you?</html>", "HTTP 407"),
        (200, b'{"nodes": [{"networkEndpoints": 5}]}', "does not understand `nodes.0.networkEndpoints`"),
    ],
)
def test_an_answer_that_is_not_the_apis_is_explained(here, cloud, status, body, expected):
    cloud.fault = lambda _: (status, {}, body)
    assert expected in here.fails(1, "pod", "ls", "--zone", ZONE)


def test_no_credentials_no_project_and_no_such_pod_are_each_explained(podctl, cloud):
    assert f"no pod named 'tpu', here or in the project {PROJECT}" in podctl.fails(
        2, "exec", "--pod", "tpu", "true"
    )
    assert "Permission denied on resource project" in podctl.fails(
        2, "pod", "show", "tpu", "--project", "theirs"
    )
    assert "is not a zone" in podctl.fails(2, "pod", "show", "tpu", "--zone", "../x")
    require_tokens(podctl, cloud)
    said = podctl.fails(2, "exec", "--pod", "tpu", "true")
    assert "gcloud has no login" in said
    assert "Run `gcloud auth login`" in said
    bare_path = sys.executable.rpartition("/")[0]
    assert "no Google Cloud credentials" in podctl.fails(2, "exec", "--pod", "tpu", "true", PATH=bare_path)
    cloud.configure("\ufeff[core]\r\n\r\naccount = someone\r\n")
    assert "gcloud config set project" in podctl.fails(2, "exec", "--pod", "tpu", "true")


@pytest.mark.parametrize("knows_every_zone", [True, False])
def test_ls_shows_every_zone_and_page_despite_passing_faults(here, cloud, knows_every_zone):
    cloud.knows_every_zone, cloud.unreachable = knows_every_zone, [f"projects/{PROJECT}/locations/me-west1-a"]
    cloud.add_node("a", "v5litepod-8", workers=1, zone=OTHER_ZONE)
    cloud.preempt(cloud.add_node("b", "v3-128", workers=0))
    cloud.add_node("c", "v99-8", workers=0, state="A_STATE_OF_THE_FUTURE")
    cloud.add_node("d", "v4-8", workers=0, state=77, health=77)
    for number in range(11):
        cloud.add_node(f"wide-{number}", "v4-8", workers=0, multisliceNode=True, state="CREATING")
    cloud.faults += [
        ("GET", "nodes", 503, "Unavailable."),
        ("GET", "nodes", 429, "Quota exceeded for requests per minute."),
    ]

    result = here.attempt("pod", "ls", "--json")

    fields = ("name", "zone", "state", "accelerator", "slices", "size")
    assert [tuple(map(pod.get, fields)) for pod in json.loads(result.stdout)] == [
        ("a", OTHER_ZONE, "READY", "v5e-8", 1, 1),
        ("b", ZONE, "PREEMPTED", "v3-128", 1, 16),
        ("c", ZONE, "UNKNOWN", None, 1, 0),
        ("d", ZONE, "UNKNOWN", "v4-8", 1, 1),
        ("wide", ZONE, "CREATING", "v4-8", 11, 11),
    ]
    assert ("could not reach me-west1-a" in result.stderr) == knows_every_zone


def test_a_name_in_two_zones_is_not_guessed_and_a_pod_that_moved_is_followed(podctl, cloud):
    here, there = (cloud.add_node("tpu", workers=1, zone=zone) for zone in (ZONE, OTHER_ZONE))
    assert f"each of {ZONE}, {OTHER_ZONE}" in podctl.fails(2, "exec", "--pod", "tpu", "true")
    assert addresses_reached(podctl, "tpu", "--zone", ZONE) == external(here)

    cloud.remove_node(here["name"])
    assert "holds nothing named tpu" in podctl("pod", "delete", "tpu", "--yes")
    assert addresses_reached(podctl, "tpu") == external(there)


def test_an_api_that_is_down_hides_no_known_pod(podctl, here, cloud):
    cloud.add_node("tpu", workers=1)
    here("pod", "add", "tpu", "--storage", "gs://b/runs")
    podctl.variables["PODCTL_TPU_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"

    result = here.attempt("pod", "ls")

    assert result.stdout.split()[-7:] == ["tpu", "cloud", "-", "v3-32", ZONE, "UNKNOWN", "gs://b/runs"]
    assert "did not answer" in result.stderr
    assert "is still there" in here("pod", "rm", "tpu")
