import time
from types import SimpleNamespace

import pytest


@pytest.fixture
def compute(cloud):
    return cloud.compute


@pytest.fixture
def run(in_process, cloud, monkeypatch):
    """A command in this process, with no pauses between its calls. Gives all that it said."""
    monkeypatch.delenv("CLOUDSDK_CONFIG")  # as for the commands that are spawned
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: None)
    monkeypatch.setattr("podctl.pods.gcp.api.time", clock)

    def run(*arguments, status=0):
        code, output, notes = in_process(*arguments)
        assert status in (None, code), output + notes
        assert "Traceback" not in notes
        return output + notes

    return run
