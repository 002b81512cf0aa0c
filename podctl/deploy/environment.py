"""Choose the Python, the packages and the environment variables that the trainer gets on a pod."""

import functools
import hashlib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podctl import shipped
from podctl.pods.pod import Pod
from podctl.pods.workers import Worker
from podctl.remote.worker.protocol.facts import WorkerFacts
from trainer.spec.kernel_sizes import SIZES_VARIABLE

TRAINER_PYTHONS = ["3.11", "3.12", "3.13", "3.14"]  # the versions that the lock covers, oldest first
_FETCHED_PYTHON = "3.12"  # uv fetches this if the workers have no version in common.
_EXTRAS = {None: "base", "cpu": "train", "gpu": "gpu", "tpu": "tpu"}
# These were measured on Linux and rounded up, except for the GPU's, which is mostly CUDA's wheels.
_BYTES_TO_INSTALL = {"base": 300 << 20, "train": 2 << 30, "gpu": 10 << 30, "tpu": 4 << 30}
_MEGASCALE_PORT = 8081

_SENT_TO_EVERY_POD = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    *("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE"),
    "STORAGE_EMULATOR_HOST",
    *("PODCTL_COMPILE_CACHE", "PODCTL_COMPILE_CACHE_GIB"),
    "LIBTPU_INIT_ARGS",
    SIZES_VARIABLE,
    "UV_DEFAULT_INDEX",
    "UV_PYTHON_INSTALL_MIRROR",
)
_SENT_TO_LOCAL_PODS = (
    *("HF_", "UV_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_"),
    *("JAX_", "XLA_", "CUDA_", "OMP_", "OPENBLAS_"),
    *("SSL_CERT_", "REQUESTS_CA_", "CURL_CA_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
)

# XLA's CPU back end allocates its buffers anew each step. By default glibc hands them back to the kernel,
# and the page faults then take about a sixth of the step.
KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}

# Opening a TPU would take it from a run, or hang.
CPU_ONLY = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PYTHONUTF8": "1", "TQDM_DISABLE": "1"}

Facts = Mapping[int, WorkerFacts]


@dataclass(frozen=True)
class Environment:
    extra: str
    python_version: str
    lock_digest: str
    requirements: tuple[str, ...] = ()  # the recipe's additions to the locked packages

    @property
    def name(self) -> str:
        locked = f"{self.extra}-{self.python_version}-{self.lock_digest}"
        digest = hashlib.sha256(ascii((locked, self.requirements)).encode()).hexdigest()[:12]
        return f"own-{digest}" if self.requirements else locked

    @property
    def bytes_to_install(self) -> int:
        return _BYTES_TO_INSTALL[self.extra.partition("+")[0]]

    def base_python(self, pythons: Mapping[str, str]) -> str:
        """Return a machine's own Python of this version, or else the version for uv to fetch."""
        return pythons.get(self.python_version, self.python_version)


def choose_environment(
    platform: str | None,
    pythons: Iterable[Mapping[str, str]],
    *,
    with_wandb: bool = False,
    with_eval: bool = False,
    requirements: Iterable[str] = (),
) -> Environment:
    """Choose one Python version for all workers, since the lock's JAX differs by version and cannot be mixed.

    If `platform` is None, the environment has only the packages that podctl itself needs.
    """
    common = sorted(set(TRAINER_PYTHONS).intersection(*pythons))
    extra = _EXTRAS[platform] + ("+wandb" if with_wandb else "") + ("+eval" if with_eval else "")
    without_libtpu, with_libtpu = lock_digests()
    digest = with_libtpu if platform == "tpu" else without_libtpu
    return Environment(extra, common[-1] if common else _FETCHED_PYTHON, digest, tuple(sorted(requirements)))


def lock_digests() -> list[str]:
    """Return the two digests that name this release's environments: without libtpu, and with it."""
    lock = shipped.LOCK.read_bytes()
    return [hashlib.sha256(lock + pins).hexdigest()[:12] for pins in (b"", shipped.LIBTPU_PINS.read_bytes())]


def pythons_of(facts: Facts) -> list[dict[str, str]]:
    return [worker["pythons"] for worker in facts.values()]


@functools.cache
def _locked_packages() -> list[dict[str, Any]]:
    return tomllib.loads(shipped.LOCK.read_text(encoding="utf-8"))["package"]


def locked_package(name: str) -> list[dict[str, Any]]:
    """Return a package's entries in the lock. It has several if its version depends on Python's."""
    return [package for package in _locked_packages() if package["name"] == name]


def pinned_versions(name: str) -> list[str]:
    if name == "libtpu":
        return re.findall(r"^libtpu==(\S+)", shipped.LIBTPU_PINS.read_text(encoding="utf-8"), re.MULTILINE)
    return [package["version"] for package in locked_package(name)]


def locked_uv() -> dict[str, Any]:
    return locked_package("uv")[0]


def forwarded_variables(pod: Pod) -> dict[str, str]:
    """Return the user's variables to send over SSH. Workers keep them only in process environments."""
    variables = {name: os.environ[name] for name in _SENT_TO_EVERY_POD if os.environ.get(name)}
    if pod.is_local:
        # A local worker has its own home, so point it at the user's gcloud configuration.
        variables["CLOUDSDK_CONFIG"] = str(Path.home() / ".config" / "gcloud")
        variables |= {
            name: value for name, value in os.environ.items() if name.upper().startswith(_SENT_TO_LOCAL_PODS)
        }
    return variables


def slice_variables(pod: Pod, workers: Sequence[Worker], index: int) -> dict[str, str]:
    """Tell libtpu which slices to join. Otherwise it trusts the VM's metadata, which lists all of them."""
    # libtpu is assumed to find a single slice with no variables set. That is unconfirmed in Compute Engine.
    if pod.slices == 1 and not pod.is_one_slice_of_many:
        return {}
    return {
        "MEGASCALE_COORDINATOR_ADDRESS": f"{workers[0].internal_address}:{_MEGASCALE_PORT}",
        "MEGASCALE_PORT": str(_MEGASCALE_PORT),
        "MEGASCALE_NUM_SLICES": str(pod.slices),
        "MEGASCALE_SLICE_ID": str(workers[index].slice),
    }


def trainer_variables(platform: str, cpu_devices: int, search_path: str) -> dict[str, str]:
    variables = {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    variables["TQDM_DISABLE"] = "1"  # The harness would fill the log with bars.
    if platform == "cpu":
        variables["JAX_NUM_CPU_DEVICES"] = str(cpu_devices)
        variables |= KEEP_FREED_MEMORY
    return variables
