"""From a bare name to logged-in workers, through the real client library."""

import getpass
import json
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.cli import wait_for
from tests.support.cloud import OTHER_ZONE, PROJECT, ZONE
from tests.support.openssh import free_port, make_key

USER = getpass.getuser()


def addresses_reached(podctl, pod, *options):
    answers = podctl.json("exec", "--pod", pod, *options, "--json", "--", "echo $SSH_CONNECTION")
    return [answer["stdout"].split()[2] for answer in answers]


def external(node):
    return [endpoint["accessConfig"]["externalIp"] for endpoint in node["networkEndpoints"]]


def internal(node):
    return [endpoint["ipAddress"] for endpoint in node["networkEndpoints"]]


def stand_in_gcloud(podctl, script):
    path = podctl.folder / "stand-in"
    path.write_text(f'#!/bin/sh\necho "$@" >> {path}.calls\n{script}\n')
    path.chmod(0o755)
    podctl.variables["STAND_IN_GCLOUD"] = str(path)
    return path.with_suffix(".calls")


def require_tokens(podctl, cloud, *tokens):
    """gcloud's own way to name another server, which keeps the credentials."""
    del podctl.variables["PODCTL_TPU_ENDPOINT"]
    podctl.variables |= {
        f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{name}": f"{cloud.url}/" for name in ("TPU", "COMPUTE", "OSLOGIN")
    }
    cloud.tokens = set(tokens)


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
    assert cloud.calls == [("GET", f"/v2/{node['name']}"), ("GET", f"/compute/v1/projects/{PROJECT}")]


def test_a_key_that_the_project_has_is_not_published_again(podctl, cloud):
    cloud.project_metadata["ssh-keys"] = f"{USER}:{cloud.key.with_suffix('.pub').read_text()}"
    node = cloud.add_node("tpu", networkConfigs=[{}, {}])
    expected = external(node)
    node["networkEndpoints"] = [
        each for first in node["networkEndpoints"] for each in (first, {"ipAddress": "127.9.9.9"})
    ]

    assert addresses_reached(podctl, "tpu") == expected
    assert cloud.count("PATCH") == 0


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

    # The stand-in turns the instance's name into its address, as the real tunnel does.
    prefix = internal(node)[0].rpartition(".")[0]
    calls = stand_in_gcloud(
        podctl, f'exec ssh -F {cloud.home}/ssh_config -W "{prefix}.$((${{4##*-}} + 1)):$5" ssh://{gate.host}'
    )
    podctl("pod", "add", "tpu", "--tunnel-through-iap")
    assert addresses_reached(podctl, "tpu") == internal(node)
    assert sorted(calls.read_text().splitlines()) == [
        f"alpha compute start-iap-tunnel t1v-n-{node['id']}-w-{n} {cloud.port} --listen-on-stdin "
        f"--verbosity=warning --project={PROJECT} --zone={ZONE}"
        for n in range(2)
    ]


def test_gclouds_token_is_used_and_fetched_again_when_it_is_refused(podctl, cloud):
    cloud.add_node("tpu", workers=1)
    calls = stand_in_gcloud(
        podctl, 'echo "Updates are available." >&2; echo "secret-$(grep -c . "$0.calls")"'
    )
    require_tokens(podctl, cloud, "secret-2")

    result = podctl.attempt("exec", "--pod", "tpu", "--", "echo in")

    assert result.stdout == "[0] in\n"
    assert calls.read_text() == "auth print-access-token --quiet\n" * 2
    assert "secret" not in result.stderr
    assert subprocess.run(["grep", "-r", "secret-", podctl.home / "pods"]).returncode == 1


def test_default_credentials_come_first_and_give_way_to_gcloud_when_they_fail(podctl, cloud):
    cloud.add_node("tpu", workers=1)
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "client_email": "robot@example.com",
        "private_key": pem.decode(),
        "token_uri": f"{cloud.url}/token",
    }
    default = cloud.gcloud / "application_default_credentials.json"
    default.write_text(json.dumps({"type": "service_account", **account}))
    calls = stand_in_gcloud(podctl, "echo of-gcloud")
    require_tokens(podctl, cloud, "of-robot@example.com")

    cloud.faults.append(("GET", PROJECT, 403, "Required 'compute.projects.get' permission."))
    podctl("exec", "--pod", "tpu", "true")
    assert not calls.exists()
    cloud.tokens = {"of-gcloud"}
    assert podctl.json("pod", "ls", "--json")[0]["state"] == "READY"
    default.write_text("{ damaged")
    assert podctl.json("pod", "ls", "--json")[0]["state"] == "READY"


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
def test_ls_shows_every_zone_and_page_despite_passing_faults(podctl, cloud, knows_every_zone):
    cloud.knows_every_zone, cloud.unreachable = knows_every_zone, [f"projects/{PROJECT}/locations/me-west1-a"]
    cloud.add_node("a", "v5litepod-8", workers=1, zone=OTHER_ZONE)
    cloud.preempt(cloud.add_node("b", "v3-128", workers=0))
    cloud.add_node("c", "v99-8", workers=0, state="A_STATE_OF_THE_FUTURE")
    for number in range(11):
        cloud.add_node(f"wide-{number}", "v4-8", workers=0, multisliceNode=True, state="CREATING")
    cloud.faults += [
        ("GET", "nodes", 503, "Unavailable."),
        ("GET", "nodes", 429, "Quota exceeded for requests per minute."),
    ]

    result = podctl.attempt("pod", "ls", "--json")

    fields = ("name", "zone", "state", "accelerator", "slices", "size")
    assert [tuple(map(pod.get, fields)) for pod in json.loads(result.stdout)] == [
        ("a", OTHER_ZONE, "READY", "v5e-8", 1, 1),
        ("b", ZONE, "PREEMPTED", "v3-128", 1, 16),
        ("c", ZONE, "UNKNOWN", None, 1, 0),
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


def test_an_api_that_is_down_hides_no_known_pod(podctl, cloud):
    cloud.add_node("tpu", workers=1)
    podctl("pod", "add", "tpu", "--storage", "gs://b/runs")
    podctl.variables["PODCTL_TPU_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"

    result = podctl.attempt("pod", "ls")

    assert result.stdout.split()[-7:] == ["tpu", "cloud", "-", "v3-32", ZONE, "UNKNOWN", "gs://b/runs"]
    assert "did not answer" in result.stderr
    assert "is still there" in podctl("pod", "rm", "tpu")
