"""The calls by which a worker deletes its own pod, in either API."""

import time
from types import SimpleNamespace

import pytest

from podctl.pods.reference import PodRef
from podctl.pods.registry import find_pod
from podctl.remote.worker.protocol.errors import TRANSIENT_STATUSES
from podctl.remote.worker.runner import cloud_vm
from tests.support.cloud import ZONE, error_reply
from tests.support.compute import GROUPS
from tests.support.storage import STORAGE
from tests.support.web import WebServer, as_json
from trainer.spec import faults

TOKEN = "of-the-vm"
EITHER_API = pytest.mark.parametrize("accelerator", ["v4-8", "tpu7x-16"])


class Metadata(WebServer):
    has_account = True

    def answer(self, request):
        if self.has_account and request.path.endswith("/service-accounts/default/token"):
            return as_json({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"})
        return 404, {}, b""


@pytest.fixture
def metadata():
    with Metadata() as server:
        server.host = server.url.removeprefix("http://")
        yield server


@pytest.fixture
def pod(run, accelerator, monkeypatch):
    monkeypatch.setattr(cloud_vm, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: None))
    run("pod", "create", "tpu", "--zone", ZONE, "--accelerator", accelerator)
    return find_pod(PodRef("tpu"))


def machines(cloud):
    return [*cloud.nodes, *cloud.compute.all("instances")]


def fail_operations(cloud, count, grpc_code, status, message):
    """The next deletions are accepted and have no effect, and their operations end with an error."""
    left = [count]

    def fault(call):
        name = call.path.partition("?")[0].rpartition("/projects/")[2].rsplit("/", 2)[0]
        is_compute = call.path.startswith("/compute")
        if call.command == "DELETE" and left[0]:
            left[0] -= 1
            link = f"projects/{name}/operations/failing"
            return as_json(
                {"selfLink": f"https://www.googleapis.com/compute/v1/{link}"}
                if is_compute
                else {"name": link}
            )
        if not call.path.endswith("/operations/failing"):
            return None
        if is_compute:
            errors = [{"code": "ERROR", "message": message}]
            return as_json({"status": "DONE", "httpErrorStatusCode": status, "error": {"errors": errors}})
        return as_json({"done": True, "error": {"code": grpc_code, "message": message}})

    cloud.fault = fault


def test_workers_take_the_same_statuses_for_passing_as_the_rest():
    assert TRANSIENT_STATUSES == faults.TRANSIENT_STATUSES


@EITHER_API
def test_passing_refusals_and_a_passing_failure_of_the_operation_are_outlasted(cloud, pod, metadata):
    urls = pod.deletion_urls()
    fail_operations(cloud, 1, 13, 503, "Internal error.")
    cloud.faults += [
        ("DELETE", "/tpu", 503, "Unavailable."),
        ("DELETE", "/tpu", 408, "Too late."),
        ("DELETE", "/tpu", 403, "Rate Limit Exceeded", "rateLimitExceeded"),
        ("GET", "", 503, "Unavailable."),
    ]
    cloud.callers.clear()

    assert cloud_vm.delete_pod(urls, metadata.host) is None

    assert (machines(cloud), list(cloud.faults), set(cloud.callers)) == ([], [], {TOKEN})


@EITHER_API
def test_an_operation_that_fails_for_good_and_an_outage_that_does_not_end_are_reported(
    cloud, pod, metadata, monkeypatch
):
    urls = pod.deletion_urls()
    fail_operations(cloud, 1, 9, 400, "It is protected.")
    assert cloud_vm.delete_pod(urls, metadata.host) == "the pod cannot delete itself: It is protected."

    cloud.fault = lambda _: error_reply(503, "Unavailable.")
    monkeypatch.setattr(cloud_vm, "_SECONDS_TO_DELETE", 0)
    assert cloud_vm.delete_pod(urls, metadata.host).endswith("minutes: Unavailable.")
    assert machines(cloud)


@pytest.mark.parametrize(
    ("accelerator", "permission"),
    [
        ("v4-8", "tpu.nodes.delete"),
        ("tpu7x-8", "compute.instances.delete"),
        ("tpu7x-16", f"compute.{GROUPS}.delete"),
    ],
)
def test_a_worker_finds_out_that_its_account_may_not_delete_the_pod(cloud, pod, metadata, permission):
    right = pod.deletion_permission()

    def problem(*permissions):
        cloud.permissions[TOKEN] = set(permissions)
        return cloud_vm.why_it_may_not_delete(right.permission, right.test_url, right.pod_url, metadata.host)

    assert problem(permission) is None
    assert problem("storage.objects.get") == f"it lacks the permission {permission}"
    cloud.disabled_apis = {"Cloud Resource Manager API"}
    assert problem(permission) is None
    assert "Permission denied" in problem()
    cloud.fault = lambda _: error_reply(503, "Unavailable.")
    assert problem() is None
    metadata.has_account = False
    assert problem(permission) == "its VMs have no service account"
    assert cloud.count("DELETE") == 0


@pytest.mark.parametrize("accelerator", ["v4-8"])
@pytest.mark.usefixtures("pod")
def test_launch_refuses_to_promise_a_deletion_that_the_pod_may_not_make(run, podctl, cloud, metadata):
    podctl.variables["PODCTL_METADATA_HOST"], cloud.permissions[TOKEN] = metadata.host, {"tpu.nodes.get"}
    options = ["--on-finish", "delete", "--storage", STORAGE]

    said = run("launch", *options, "--", "true", status=2)

    assert "it lacks the permission tpu.nodes.delete" in said
    assert "--role roles/tpu.admin" in said
    assert run("runs", "--json") == "[]\n"
