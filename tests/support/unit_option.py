"""A pytest plugin: `--unit` runs only the unit tests, which need nothing but `.venv`.

A file joins them with `pytestmark = pytest.mark.unit`, and `--unit` imports no other file. A test in such a
file that needs a server, the network or anything from `.tools` is marked `not_unit`. Without that mark it
fails, with or without `--unit`, so that a run of the whole suite also keeps the unit tests independent.
"""

import contextlib
import pkgutil
import threading
from unittest import mock

import pytest

# These start a server or a peer. `podctl`, `in_process`, `hosts` and `cloud` all depend on `index`.
_SET_UP_FIXTURES = {"index", "peer", "chat_peer"}
_NETWORK_CALLS = ("socket.getaddrinfo", "socket.socket.bind", "socket.socket.connect")
_running = None  # This is the unit test that is being set up or run, if there is one.


def refuse_in_a_unit_test(need):
    if _running:
        pytest.fail(f"{_running.name} is a unit test, but needs {need}. Mark it with `pytest.mark.not_unit`.")


def _is_unit(item):
    marks = {mark.name for mark in item.iter_markers()}
    return "unit" in marks and not marks & {"not_unit", "long"}


def pytest_addoption(parser):
    parser.addoption("--unit", action="store_true", help="run only the tests that need nothing but .venv")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--unit") and collection_path.match("test_*.py"):
        return b"pytest.mark.unit" not in collection_path.read_bytes() or None  # None lets --ignore decide.
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--unit"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_unit(item)])
        items[:] = filter(_is_unit, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _guarded(item):
        for name in sorted(_SET_UP_FIXTURES.intersection(item.fixturenames)):
            refuse_in_a_unit_test(f"the fixture `{name}`")
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _guarded(item):
        return (yield)


@contextlib.contextmanager
def _guarded(item):
    with contextlib.ExitStack() as stack:
        if _is_unit(item):
            stack.enter_context(mock.patch(f"{__name__}._running", item))
            for name in _NETWORK_CALLS:
                stack.enter_context(mock.patch(name, _refusing(name)))
        yield


def _refusing(name):
    """Return a replacement for this network call. Threads that earlier tests left may still use it."""
    original = pkgutil.resolve_name(name)
    earlier_threads = set(threading.enumerate()) - {threading.current_thread()}

    def call(*arguments, **options):
        if threading.current_thread() not in earlier_threads:
            refuse_in_a_unit_test(f"the network ({name})")
        return original(*arguments, **options)

    return call
