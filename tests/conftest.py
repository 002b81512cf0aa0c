import contextlib
import gc
import os
import signal
import sys
import threading
from unittest import mock

import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from podctl import notices
from podctl.cli.main import main
from tests.support.cli import QUICK_COMPILE, ROOT, TOOLS, Podctl, PodctlHere, processes_under
from tests.support.cloud import Cloud
from tests.support.index import PackageIndex
from tests.support.openssh import Hosts
from tests.support.tmux import Tmux

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of every project module imported so far, and has no setting to stop
# that. The examples would then depend on which tests ran earlier, and change with any edit of the source.
mock.patch.object(providers, "_get_local_constants", providers.Constants).start()

# Nothing of the developer's own set-up may decide a test, or be reached by one.
OF_TOOLS = ("PODCTL_", "UV_", "JAX_", "XLA_", "SSH_", "HF_TOKEN", "WANDB_", "FORCE_COLOR", "TMUX")
OF_GOOGLE = ("CLOUDSDK_", "GOOGLE_", "GCLOUD_", "STORAGE_EMULATOR_", "TENSORSTORE_")
for name in list(os.environ):
    if name.startswith((*OF_TOOLS, *OF_GOOGLE)):
        del os.environ[name]
os.environ["CLOUDSDK_CONFIG"] = os.devnull
os.environ["PATH"] = os.pathsep.join(
    [str(ROOT / "tests/support/bin"), str(TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"]
)
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(QUICK_COMPILE)
# Idle threads of NumPy's and PyTorch's would spin on the cores that other tests are waiting for.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand commands compiles podctl anew
# A background job ignores Ctrl-C, and so would its children. Unlike that, a handler is reset for them.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # JAX keeps every traced program, and each full collection goes through them all.


@pytest.hookimpl(tryfirst=True)  # before -m
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("long_except")
        if marker and not any(part in item.callspec.id for part in marker.args):
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def index():
    with PackageIndex() as server:
        yield server


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Where workers keep environments. Tests share it, so that the trainer's is installed only once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def compile_cache(cache):
    """Many tests train the same small model."""
    os.environ["PODCTL_COMPILE_CACHE"] = str(cache / "compiled")


@pytest.fixture(scope="session", autouse=True)
def datasets_cache(cache):
    """For the commands and the peer, which turn a task's data into Arrow files."""
    os.environ["HF_DATASETS_CACHE"] = str(cache / "datasets")


@pytest.fixture(scope="session")
def podctl_in(index, cache):
    @contextlib.contextmanager
    def make(folder):
        command = Podctl(folder, index.variables)
        command.home.mkdir()
        (command.home / "cache").symlink_to(cache)
        try:
            yield command
        finally:
            command.end_keepers()
            for process in processes_under(folder):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    return make


@pytest.fixture
def podctl(podctl_in, tmp_path, monkeypatch):
    with podctl_in(tmp_path) as command:
        monkeypatch.setenv("PODCTL_HOME", str(command.home))  # for tests that also call podctl's modules
        yield command


@pytest.fixture
def in_process(podctl, capfd, monkeypatch, tmp_path):
    """Runs a command with no start-up to pay for. Gives its exit status, its output and its notes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments):
        for name, value in (podctl.variables | {"PODCTL_KEEP_SECONDS": "0"}).items():
            if os.environ.get(name) != value and name != "PYTEST_CURRENT_TEST":
                monkeypatch.setenv(name, value)
        monkeypatch.setattr(notices, "_sent", set())
        monkeypatch.setattr(notices, "_listeners", [])
        _forget_google_logins()
        monkeypatch.setattr(sys, "argv", ["podctl", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        # A process's timers end with it. Here they would write into the output of a later test.
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and thread.function.__module__.startswith("podctl."):
                thread.cancel()
        return ending.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture
def here(podctl, in_process):
    """Use this in place of `podctl` where the command's own process is not the point."""
    return PodctlHere(podctl, in_process)


def pytest_runtest_teardown():
    _forget_google_logins()


def _forget_google_logins():
    """A process keeps the identity that it has chosen, and here one process runs many commands."""
    if login := sys.modules.get("podctl.pods.gcp.login"):
        login.login_for.cache_clear()
        login._only_identity.clear()


@pytest.fixture
def refusal(in_process):
    """The message of a request that must be refused as wrong."""

    def run(*arguments):
        status, output, notes = in_process(*arguments)
        assert status == 2, output + notes
        return notes

    return run


@pytest.fixture
def hosts(podctl):
    with contextlib.closing(Hosts(podctl)) as made:
        yield made


@pytest.fixture
def lab(podctl, hosts):
    podctl.variables["PODCTL_POD"] = "lab"
    return hosts.pod("lab", 2)


@pytest.fixture
def tmux(podctl):
    with contextlib.closing(Tmux(podctl)) as server:
        yield server


@pytest.fixture
def cloud(podctl, hosts):
    with Cloud(podctl, hosts) as server:
        yield server


@pytest.fixture(scope="session")
def peer():
    from tests.support.peer import started_peer

    with started_peer() as started:
        yield started


@pytest.fixture(scope="module")
def chat_peer():
    from tests.support.peer import started_peer

    with started_peer(ROOT / "tests/support/chat_peer_program.py") as started:
        yield started


@pytest.fixture
def recipe(tmp_path):
    from tests.support.corpus import write_small_recipe

    return write_small_recipe(tmp_path)
