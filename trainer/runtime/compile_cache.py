"""Compiled programs, kept beside the runs, where every worker finds them and a new pod does too.

JAX's own cache lets each process hit or miss by itself, and CPU collectives then wait for ever.
"""

import contextlib
import hashlib
import os
import platform
import re
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import jaxlib
from etils import epath
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from trainer.runtime.cluster import Cluster
from trainer.spec.errors import summary
from trainer.spec.package import source_digest

Compile = Callable[[Lowered], Compiled]

_FOLDER = ".compiled"
_OF_THE_COMPILER = ("JAX_", "XLA_FLAGS", "LIBTPU_INIT_ARGS")


class CompileCache:
    """Every process must make the same calls in the same order. A fault only costs a compile."""

    def __init__(self, storage: epath.Path, mesh: Mesh, cluster: Cluster, say: Callable[[str], None]) -> None:
        place = os.environ.get("PODCTL_COMPILE_CACHE") or storage / _FOLDER
        self._folder = None if place == "off" else epath.Path(place).expanduser()
        self._devices, self._cluster, self._say = list(mesh.devices.flat), cluster, say
        self._writers: list[threading.Thread] = []
        self._setting = repr([_software(), _hardware(mesh)])
        self.hits = self.misses = 0

    def __call__(self, lowered: Lowered) -> Compiled:
        if self._folder is None:
            self.misses += 1
            return lowered.compile()
        key = f"{self._setting}{lowered.args_info}{lowered.as_text()}"
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        loaded = self._load(path, lowered)
        if all(self._cluster.gather(loaded is not None)) and loaded:
            self.hits += 1
            return loaded
        self.misses += 1
        compiled = lowered.compile()
        if self._cluster.is_leader:
            self._writers.append(threading.Thread(target=self._store, args=(path, compiled), daemon=True))
            self._writers[-1].start()
        return compiled

    def finish(self) -> None:
        for writer in self._writers:
            writer.join()

    def _load(self, path: epath.Path, lowered: Lowered) -> Compiled | None:
        with contextlib.suppress(Exception):  # Each storage back end has errors of its own.
            return serialize_executable.deserialize_and_load(
                zlib.decompress(path.read_bytes()),  # Its checksum refuses a damaged or half-written one.
                jax.tree.structure(lowered.args_info),
                lowered.out_tree,
                self._devices[0].client,
                self._devices,
            )
        return None

    def _store(self, path: epath.Path, compiled: Compiled) -> None:
        try:
            content = zlib.compress(serialize_executable.serialize(compiled)[0], 1)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except Exception as error:
            self._say(f"cannot keep a compiled program in {path.parent}: {summary(error)}")


def _software() -> list[object]:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_OF_THE_COMPILER))
    return [source_digest(), sys.version_info[:2], jax.__version__, jaxlib.__version__, variables]


def _hardware(mesh: Mesh) -> list[object]:
    first = mesh.devices.flat[0]
    places = [(each.id, each.device_kind, getattr(each, "coords", None)) for each in mesh.devices.flat]
    return [first.client.platform_version, places, _processor() if first.platform == "cpu" else None]


def _processor() -> list[str]:
    """A CPU's program uses the instructions of the one that compiled it."""
    features = []
    with contextlib.suppress(OSError):
        features = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [platform.machine(), *features[:1]]
