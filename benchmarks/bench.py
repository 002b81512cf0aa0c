"""A state folder and a package index on loopback, as the tests have them."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.support.cli import QUICK_COMPILE, ROOT, TOOLS, Podctl, processes_under
from tests.support.index import PackageIndex


@contextlib.contextmanager
def bench() -> Iterator[Podctl]:
    path = os.pathsep.join(
        [str(ROOT / "tests/support/bin"), str(TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"]
    )
    os.environ.update(
        QUICK_COMPILE, PATH=path, CLOUDSDK_CONFIG=os.devnull, JAX_PLATFORMS="cpu", no_proxy="127.0.0.1"
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what it started is ended
    with tempfile.TemporaryDirectory() as folder, PackageIndex() as index:
        try:
            yield (podctl := Podctl(Path(folder), index.variables))
        finally:
            podctl.end_keepers()
            for process in processes_under(Path(folder)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
