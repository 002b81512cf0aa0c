"""A new kind of pod is one module, and one name in `KINDS`."""

import json

import podctl.pods as pods_package
from tests.support.cli import write

KIND = """
from podctl.pods.kind import PodKind
from podctl.pods.reference import PodRef
from podctl.pods.registry import recall_pod
from podctl.pods.pod import Pod
from podctl.pods.settings import PodSettings, settings_path, stored_kind

class RackSettings(PodSettings):
    kind: str = "rack"
    shelves: int

class RackPod(Pod):
    size = property(lambda self: self.settings.shelves)

    def workers(self):
        return recall_pod(PodRef(f"local:{self.size}")).workers()

    describe_workers = workers

    def remember_location(self):
        self.save()

class Racks(PodKind):
    def recall(self, pod):
        if stored_kind(pod.name) == "rack":
            return RackPod(pod.name, RackSettings.load(settings_path(pod.name)))

    def find(self, pod):
        on_site = RackPod(pod.name, RackSettings(shelves=3)) if pod.name == "b12" else None
        return super().find(pod) or on_site

KIND = Racks()
"""


def test_every_command_drives_a_kind_that_only_its_module_knows(in_process, monkeypatch, tmp_path):
    write(tmp_path / "kinds", {"rack.py": KIND})
    monkeypatch.setattr(pods_package, "__path__", [*pods_package.__path__, str(tmp_path / "kinds")])
    for module in ("registry", "settings"):
        monkeypatch.setattr(f"podctl.pods.{module}.KINDS", pods_package.KINDS | {"rack": "podctl.pods.rack"})

    def output(*arguments):
        status, said, notes = in_process(*arguments)
        assert status == 0, notes
        return said

    assert "[2] hello" in output("launch", "--pod", "b12", "--name", "job", "--", "echo", "hello")
    assert json.loads(output("status", "job", "--json"))["pod"] == "b12"
    assert {"name": "b12", "kind": "rack", "size": 3}.items() <= json.loads(output("pod", "ls", "--json"))[
        0
    ].items()
    assert output("pod", "rm", "b12") == "Removed b12.\n"
