"""The host keys that a pod's VMs have published as guest attributes.

Compute Engine allows ten queries a minute for each VM, so all commands share one reading for a while.
"""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from podctl.home import DamagedFile
from podctl.pods.gcp.compute.api import Api
from podctl.pods.gcp.compute.schema import Instance
from podctl.stored import Stored
from trainer.spec.errors import UserError

_SECONDS_TO_KEEP = 30


class _Reading(Stored):
    time: float
    keys: dict[int, tuple[str, ...]]  # by instance id


def published_host_keys(api: Api, instances: Sequence[Instance], cache: Path) -> list[tuple[str, ...]]:
    def read(instance: Instance) -> tuple[str, ...]:
        with contextlib.suppress(UserError):  # They are needed only to vouch for a key that has changed.
            return api.host_keys(instance)
        return ()

    ids = [instance.id for instance in instances]
    with contextlib.suppress(DamagedFile):
        kept = _Reading.load(cache)
        if kept and 0 <= time.time() - kept.time < _SECONDS_TO_KEEP and set(ids) <= set(kept.keys):
            return [kept.keys[machine] for machine in ids]
    with ThreadPoolExecutor(16) as pool:
        keys = list(pool.map(read, instances))
    with contextlib.suppress(OSError):
        _Reading(time=time.time(), keys=dict(zip(ids, keys, strict=True))).save(cache)
    return keys
