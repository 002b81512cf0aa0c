"""Describe the devices of a TPU to JAX, so that a machine without one can compile for it."""

import os
from typing import Any

from trainer.spec.accelerators import Accelerator

# Without these variables, libtpu would ask the cloud's metadata server what it is running on, write logs to
# /tmp, and lock out a second process. The accelerator named here is never used.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_PLATFORMS": "cpu",
}


def keep_offline() -> None:
    """Replace this machine's JAX variables, which a pod would not have. Call this before importing JAX."""
    for name in [name for name in os.environ if name.startswith(("JAX_", "XLA_", "TPU_", "MEGASCALE_"))]:
        del os.environ[name]
    os.environ.update(_OFFLINE)


def absent_devices(accelerator: Accelerator, slices: int = 1) -> list[Any]:
    from jax.experimental import topologies

    family, grid = accelerator.family, accelerator.topology
    assert grid
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    if family.units_per_chip > family.devices_per_chip:
        options["chip_config_name"] = "megacore"  # A chip's two cores are one device.
    if accelerator.hosts == 1:
        options["chips_per_host_bounds"] = (*map(int, grid.split("x")), 1)[:3]
    name = "v5" if family.name == "v5p" else family.name
    return topologies.get_topology_desc(f"{name}:{grid}", "tpu", **options).devices
