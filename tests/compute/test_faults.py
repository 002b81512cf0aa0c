"""A failure at each call of `pod create` and `pod delete`, in turn."""

import itertools
import json
import signal
import threading

import pytest

from tests.support.cli import wait_for
from tests.support.cloud import ZONE, error_reply
from tests.support.compute import GROUPS

DELETE = ["pod", "delete", "tpu", "--yes"]
OUTAGE_CALLS = 14  # It outlasts the retries, and those of the clean-up. Only the wait for capacity goes on.


class Injection:
    """At the call of this number. An outage and a Ctrl-C come after that call has taken effect."""

    def __init__(self, cloud, how, number):
        self._cloud, self._how, self._number, self._calls = cloud, how, number, itertools.count()
        self.has_struck = False

    def __enter__(self):
        self._cloud.fault = self._fault
        return self

    def __exit__(self, *_):
        self._cloud.fault = lambda _: None

    def _fault(self, call):
        number = next(self._calls)
        if not 0 <= number - self._number < (OUTAGE_CALLS if self._how == "outage" else 1):
            return None
        self.has_struck = True
        if self._how == "refusal":
            return error_reply(403, "Required permission is missing.", "forbidden")
        if number == self._number:
            self._cloud.answer(call)
        if self._how == "ctrl-c":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return error_reply(503, "Internal error. Please try again.", "backendError")


def create(accelerator):
    return ["pod", "create", "tpu", "--zone", ZONE, "--accelerator", accelerator, "--spot"]


def names_listed(run):
    return [pod["name"] for pod in json.loads(run("pod", "ls", "--json"))]


def assert_next_delete_leaves_nothing(run, compute):
    said = run(*DELETE, status=None)
    assert (compute.leftovers(), names_listed(run)) == ([], []), said


@pytest.mark.parametrize("how", ["refusal", "outage", "ctrl-c"])
@pytest.mark.parametrize("accelerator", ["tpu7x-8", "tpu7x-16"], ids=["instance", "group"])
@pytest.mark.long_except("group-outage")
def test_after_a_failure_at_any_call_of_create_the_next_command_deletes_or_completes_it(
    run, cloud, compute, accelerator, how
):
    half_made = 0
    for number in itertools.count():
        for next_command in ("delete", "create"):
            with Injection(cloud, how, number) as injection:
                said = run(*create(accelerator), status=None)
            if not injection.has_struck:
                assert number > 12
                assert half_made or (how, accelerator) == ("refusal", "tpu7x-8")
                return
            half_made += bool(compute.resources)
            if how == "refusal":  # The API still answers, so it has cleaned up, or the pod is on its way.
                assert compute.all(GROUPS) or compute.all("instances") or not compute.leftovers(), said
            if next_command == "create":
                if "already a pod" in run(*create(accelerator), status=None):
                    wait_for(lambda: "READY" in run("pod", "show", "tpu"), 10, pause=0)
                (pod,) = json.loads(run("pod", "ls", "--json"))
                assert (pod["state"], pod["size"]) == ("READY", len(compute.running()))
            assert_next_delete_leaves_nothing(run, compute)


@pytest.mark.parametrize("how", ["refusal", "outage", "ctrl-c"])
@pytest.mark.parametrize("accelerator", ["tpu7x-8", "tpu7x-16"], ids=["instance", "group"])
@pytest.mark.long_except("instance-ctrl-c")
def test_after_a_failure_at_any_call_of_delete_the_rest_is_listed_and_then_deleted(
    run, cloud, compute, accelerator, how
):
    for number in itertools.count():
        run(*create(accelerator))
        with Injection(cloud, how, number) as injection:
            said = run(*DELETE, status=None)
        if "Deleted tpu." in said:
            assert compute.leftovers() == []
        else:
            assert names_listed(run) == ["tpu"]
        assert_next_delete_leaves_nothing(run, compute)
        if not injection.has_struck:
            assert number > 12
            return


@pytest.mark.parametrize(("accelerator", "ending"), [("tpu7x-8", "/instances"), ("tpu7x-16", GROUPS)])
def test_delete_waits_for_a_request_that_has_not_shown_yet(run, cloud, compute, accelerator, ending):
    def interrupt(call):
        if call.command == "POST" and f"{ending}?" in call.path:
            reply = cloud.answer(call)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return reply
        return None

    cloud.fault, compute.calls_until_done = interrupt, 60
    assert "`podctl pod delete tpu` withdraws it" in run(*create(accelerator), status=None)
    assert compute.all(GROUPS) == compute.all("instances") == []

    assert "can be deleted only after that" in run(*DELETE)
    assert compute.leftovers() == []


def test_another_machine_finds_a_template_and_a_policy_that_were_left(run, podctl, cloud, compute):
    run(*create("tpu7x-16"))
    compute.delete_as_owner(*compute.all(GROUPS))
    podctl.variables["PODCTL_HOME"] = str(podctl.folder / "another-machine")

    assert "tpu is PARTIAL" in run("pod", "ls")
    assert_next_delete_leaves_nothing(run, compute)
