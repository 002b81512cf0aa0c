import pytest


@pytest.fixture(autouse=True)
def _share_the_commands_state(podctl, monkeypatch):
    monkeypatch.setenv("PODCTL_HOME", str(podctl.home))
