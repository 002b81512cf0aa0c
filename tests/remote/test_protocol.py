"""mypy checks each end against the declarations. This checks what joins them."""

import inspect
import subprocess

from podctl.remote.worker.agent.server import implementation_of
from podctl.remote.worker.protocol import calls
from tests.support.cli import ROOT, provisioned

DECLARED = [
    call
    for _, call in inspect.getmembers(calls, inspect.isfunction)
    if call.__module__ == calls.__name__ and call is not calls.implements
]


def test_each_declared_call_reaches_a_function_with_the_same_parameters():
    for call in DECLARED:
        implemented = implementation_of(call.__name__)
        assert inspect.signature(implemented).parameters.keys() == inspect.signature(call).parameters.keys()
    assert len(DECLARED) > 30


def test_an_unchanged_push_imports_none_of_the_slow_modules():
    program = (
        "import sys; sys.path.insert(0, sys.argv[1]); from worker.agent.server import implementation_of;"
        "implementation_of('check_mirror')(folder=sys.argv[1], name='any'); print(*sys.modules)"
    )
    command = [provisioned("pythons/3.8"), "-I", "-S", "-B", "-c", program, ROOT / "podctl/remote"]

    imported = set(subprocess.check_output(command, text=True).split())

    assert "worker.files.records" in imported
    assert not imported & {
        "typing",
        "hashlib",
        "pathlib",
        "socket",
        "ssl",
        "subprocess",
        "worker.protocol.calls",
    }
