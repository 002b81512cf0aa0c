"""The process that holds one pod's connections between commands. `client.py` calls it."""

import contextlib
import gc
import json
import os
import socket

from podctl.remote.keeper.starting import socket_id

_MAX_SETTINGS_BYTES = 1 << 16


def main() -> None:
    gc.disable()
    from podctl.remote.keeper.pool import Pool  # The import is faster with garbage collection off.

    gc.freeze()  # Later collections then skip the libraries' objects.
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as parent:
        settings, descriptors, *_ = socket.recv_fds(parent, _MAX_SETTINGS_BYTES, 1)
    if not descriptors:  # The command that started it early was killed.
        return
    own_id, idle_seconds, pod_folder = json.loads(settings)
    endpoint = socket.socket(fileno=descriptors[0])
    path = endpoint.getsockname()

    def is_wanted() -> bool:
        return own_id is not None and socket_id(path) == own_id and os.path.exists(f"{pod_folder}/pod.json")

    pool = Pool()
    pool.serve(endpoint, is_wanted, idle_seconds)
    if socket_id(path) == own_id:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    pool.close()
    os._exit(0)


if __name__ == "__main__":
    main()
