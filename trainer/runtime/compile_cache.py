"""A cache of compiled programs in the runs' storage, which all workers and later pods share.

JAX's own cache lets each process hit or miss independently, and CPU collectives then hang.
"""

import contextlib
import hashlib
import math
import os
import pickle
import platform
import re
import sys
import threading
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import flax
import jax
import jaxlib
import numpy
import optax
from etils import epath
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError, summary
from trainer.spec.package import source_digest

Lower = Callable[[], Lowered]

_COMPILER_VARIABLES = ("JAX_", "XLA_FLAGS", "LIBTPU_INIT_ARGS")
_LIMIT_VARIABLE, _DEFAULT_GIB = "PODCTL_COMPILE_CACHE_GIB", 4
_PREFIX = "podctl-"  # The folder may be the user's, and hold other files.
_ENTRY = re.compile(rf"{_PREFIX}[0-9a-f]{{64}}")


class Compile(Protocol):
    def __call__(self, lower: Lower, description: str | None = None) -> Compiled:
        """`description` has all that the program depends on, besides podctl, its libraries and the mesh."""

    def __hash__(self) -> int: ...


def compile_anew(lower: Lower, description: str | None = None) -> Compiled:
    return lower().compile()


class CompileCache:
    """Every process must make the same calls in the same order. A storage error only causes a compile.

    A program is keyed by its lowered text, so that runs share it. A second entry, the link, maps its
    description to that key, so that a restart does not have to trace the program.

    After a failure that a cached program may have caused, the runners set `PODCTL_COMPILE_ANEW` for every
    process. Nothing is loaded then, and the new programs replace their entries.
    """

    def __init__(self, storage: epath.Path, mesh: Mesh, cluster: Cluster, say: Callable[[str], None]) -> None:
        place = os.environ.get("PODCTL_COMPILE_CACHE") or storage / ".compiled"
        self._is_off = place == "off"
        self._folder = epath.Path(place).expanduser()
        self._limit = _max_bytes()
        self._devices, self._cluster, self._say = list(mesh.devices.flat), cluster, say
        self._writers: list[threading.Thread] = []
        self._in_use: set[str] = set()
        self._fingerprint = repr([_software(), _hardware(mesh)])
        self.hits = self.misses = 0
        self._may_load = not os.environ.get("PODCTL_COMPILE_ANEW")
        if not (self._may_load or self._is_off):
            say("compiling anew, in case a program from the compile cache caused the failure")

    def __call__(self, lower: Lower, description: str | None = None) -> Compiled:
        if self._is_off:
            self.misses += 1
            return compile_anew(lower)
        link = self._name(f"link {description}") if description else None
        if link and (cached := self._load_on_all(lambda: self._load(*pickle.loads(self._read(link))))):
            return cached
        lowered = lower()
        name = self._name(f"program {lowered.args_info}{lowered.as_text()}")
        entry = name, jax.tree.structure(lowered.args_info), lowered.out_tree
        new: dict[str, Callable[[], bytes]] = {}
        if not (compiled := self._load_on_all(lambda: self._load(*entry))):
            self.misses += 1
            compiled = lowered.compile()
            new[name] = lambda: serialize_executable.serialize(compiled)[0]
        if link:
            new[link] = lambda: pickle.dumps(entry)
        if new and self._cluster.is_leader:
            self._writers.append(threading.Thread(target=self._store, args=(new,), daemon=True))
            self._writers[-1].start()
        return compiled

    def finish(self) -> None:
        for writer in self._writers:
            writer.join()

    def _name(self, key: str) -> str:
        name = _PREFIX + hashlib.sha256(f"{self._fingerprint}{key}".encode()).hexdigest()
        self._in_use.add(name)
        return name

    def _load_on_all(self, load: Callable[[], Compiled]) -> Compiled | None:
        if not self._may_load:
            return None
        loaded = None
        with contextlib.suppress(Exception):  # Each storage back end has errors of its own.
            loaded = load()
        if not all(self._cluster.gather(loaded is not None)):
            return None
        self.hits += 1
        return loaded

    def _load(self, name: str, arguments: Any, results: Any) -> Compiled:
        self._in_use.add(name)
        return serialize_executable.deserialize_and_load(
            self._read(name), arguments, results, self._devices[0].client, self._devices
        )

    def _read(self, name: str) -> bytes:
        # zlib's checksum detects a damaged or half-written entry.
        return zlib.decompress((self._folder / name).read_bytes())

    def _store(self, entries: dict[str, Callable[[], bytes]]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for name, content in entries.items():
                (self._folder / name).write_bytes(zlib.compress(content(), 1))
            _prune(self._folder, self._limit, self._in_use)
        except Exception as error:
            self._say(f"cannot keep a compiled program in {self._folder}: {summary(error)}")


def _max_bytes() -> float:
    stated = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIB
    with contextlib.suppress(ValueError):
        if not (math.isnan(gib := float(stated)) or gib < 0):
            return gib * 2**30
    raise RequestError(
        f"{_LIMIT_VARIABLE} should be a number of GiB, not '{stated}'.",
        hint=f"The default is {_DEFAULT_GIB}.",
    )


def _prune(folder: epath.Path, limit: float, in_use: Collection[str]) -> None:
    """Remove the entries that were written longest ago."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another run may be pruning too.
            if _ENTRY.fullmatch(path.name):
                entries.append((path.stat(), path))
    excess = sum(stat.length for stat, _ in entries) - limit
    for stat, path in sorted(entries, key=lambda entry: entry[0].mtime):
        if excess > 0 and path.name not in in_use:
            path.unlink(missing_ok=True)
            excess -= stat.length


def _software() -> list[object]:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_VARIABLES))
    versions = [library.__version__ for library in (jax, jaxlib, flax, optax, numpy)]
    return [source_digest(), sys.version_info[:2], versions, variables]


def _hardware(mesh: Mesh) -> list[object]:
    first = mesh.devices.flat[0]
    places = [
        (device.id, device.device_kind, getattr(device, "coords", None)) for device in mesh.devices.flat
    ]
    return [
        first.client.platform_version,
        mesh.shape_tuple,
        places,
        _processor() if first.platform == "cpu" else None,
    ]


def _processor() -> list[str]:
    """Identify the CPU, since a program may use any instruction of the CPU that compiled it."""
    features = []
    with contextlib.suppress(OSError):
        features = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [platform.machine(), *features[:1]]
