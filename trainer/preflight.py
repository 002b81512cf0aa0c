"""What every worker checks before anything is compiled."""

import secrets
from typing import Any

import jax
from etils import epath

from trainer.cluster import Cluster
from trainer.spec.errors import RequestError, WorkError, unshared_folder_error

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def choose_platform(platform: str | None) -> None:
    """Call before JAX starts. A platform that is named fails with its own reason, and does not fall back."""
    if platform:
        jax.config.update("jax_platforms", _JAX_PLATFORMS[platform])


def find_devices(platform: str | None, expected: int | None) -> list[Any]:
    hint = "Check that nothing else holds the accelerator. To train on CPUs on purpose, pass --platform cpu."
    try:
        devices = jax.devices()
    except RuntimeError as error:
        reason = str(error).partition(" (set JAX_PLATFORMS")[0]
        raise WorkError(
            f"JAX finds no {(platform or 'usable').upper()} device: {reason}", hint=hint
        ) from None
    if platform and devices[0].platform != platform:
        raise WorkError(
            f"JAX finds no {platform.upper()} device, only {devices[0].platform.upper()}s.", hint=hint
        )
    if expected and len(devices) != expected:
        raise WorkError(
            f"JAX finds {len(devices)} devices, and the pod should have {expected}.",
            hint="Check that the pod lists all of its workers, and that each sees all of its devices.",
        )
    return devices


def check_shared_folder(folder: epath.Path, cluster: Cluster) -> None:
    """Every process writes a file, and must then see the leader's."""
    token = cluster.broadcast(lambda: secrets.token_hex(8))

    def marker(worker: int) -> epath.Path:
        # Beside the run's folder, so that a refused run leaves none.
        return folder.parent / f".podctl-check-{token}-{worker}"

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        marker(cluster.worker).write_text("")
    except Exception as error:  # Each storage back end has errors of its own.
        raise RequestError(
            f"Cannot write to the checkpoint folder {folder.parent}: {error}",
            hint="Check its permissions, or choose another with --storage.",
        ) from None
    workers = cluster.gather(cluster.worker)
    blind = cluster.gather(not marker(workers[0]).exists())
    marker(cluster.worker).unlink()
    if any(blind):
        raise unshared_folder_error(str(folder.parent), workers[blind.index(True)], workers[0])
