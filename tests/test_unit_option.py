"""`--unit` collects only marked files, and a unit test that needs any set-up fails."""

import os
import subprocess
import sys

from tests.support.cli import ROOT, write

MARKED = """
import socket
import pytest
from tests.support.cli import provisioned

pytestmark = pytest.mark.MARK

@pytest.fixture
def index():
    return "a server"

@pytest.fixture
def podctl(index):
    return index

@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server

def test_plain():
    assert sum([1, 2]) == 3

def test_fixture(podctl):
    assert podctl

def test_tools():
    assert provisioned(".")

def test_network(listener):
    assert listener

@pytest.mark.not_unit
def test_excused(podctl):
    assert podctl
""".replace("MARK", "unit")  # The whole mark would make `--unit` import this file.


def pytest_in(folder, *options):
    command = [sys.executable, "-m", "pytest", "-ptests.support.unit_option", "-q", "--tb=short", *options]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables.pop("PYTEST_ADDOPTS", None)
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True).stdout


def test_only_marked_files_are_imported_and_a_test_that_needs_set_up_fails_in_any_run(tmp_path):
    write(tmp_path, {"test_marked.py": MARKED, "test_other.py": "raise ImportError"})

    alone, in_the_suite = pytest_in(tmp_path, "--unit"), pytest_in(tmp_path, "test_marked.py")

    assert "1 failed, 1 passed, 1 deselected" in alone
    assert "1 failed, 2 passed" in in_the_suite
    for output in (alone, in_the_suite):
        assert "2 errors" in output
        assert "test_fixture is a unit test, but needs the fixture `index`" in output
        assert "test_tools is a unit test, but needs .tools/" in output
        assert "test_network is a unit test, but needs the network" in output
