"""Start the accelerators, clean up after libtpu, and read their errors.

The trainer imports this module before it may import JAX.
"""

from typing import Any

from trainer.runtime.libtpu import allow_locked_memory, hint_for
from trainer.spec.errors import WorkError, counted

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def choose_platform(platform: str | None) -> None:
    """Call before JAX starts. A platform that is named fails with its own reason, and does not fall back."""
    import jax

    allow_locked_memory()
    if platform:
        jax.config.update("jax_platforms", _JAX_PLATFORMS[platform])


def find_devices(platform: str | None, expected: int | None) -> list[Any]:
    import jax

    try:
        devices = jax.devices()
    except RuntimeError as error:
        reason = str(error).partition(" (set JAX_PLATFORMS")[0]
        raise WorkError(
            f"JAX finds no {(platform or 'usable').upper()} device: {reason}", hint=hint_for(reason)
        ) from None
    if platform and devices[0].platform != platform:
        raise WorkError(
            f"JAX finds no {platform.upper()} device, only {devices[0].platform.upper()}s.",
            hint=hint_for(""),
        )
    if expected and len(devices) != expected:
        raise WorkError(
            f"JAX finds {counted(len(devices), 'device')}, and the pod should have {expected}.",
            hint="Check that the pod lists all of its workers, and that each sees all of its devices.",
        )
    return devices
