"""The process that holds one pod's connections between commands. `client.py` calls it."""

import contextlib
import gc
import json
import os
import socket

from podctl.remote.keeper.starting import identity

_MAX_ORDERS_BYTES = 1 << 16


def main() -> None:
    gc.disable()
    from podctl.remote.keeper.pool import Pool  # only now, with no collections

    gc.freeze()  # so that no collection goes through the libraries
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as line:
        orders, descriptors, *_ = socket.recv_fds(line, _MAX_ORDERS_BYTES, 1)
    if not descriptors:  # The command that started it early was killed.
        return
    own, idle_seconds, pod_folder = json.loads(orders)
    endpoint = socket.socket(fileno=descriptors[0])
    path = endpoint.getsockname()

    def is_wanted() -> bool:
        return own is not None and identity(path) == own and os.path.exists(f"{pod_folder}/pod.json")

    pool = Pool()
    pool.serve(endpoint, is_wanted, idle_seconds)
    if identity(path) == own:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    pool.close()
    os._exit(0)


if __name__ == "__main__":
    main()
