"""The process that holds one pod's connections between commands. `client.py` starts it, and calls it."""

import contextlib
import gc
import os
import socket
import sys


def main() -> None:
    descriptor, idle_seconds, pod_folder = sys.argv[1:]
    endpoint = socket.socket(fileno=int(descriptor))
    path = endpoint.getsockname()

    def identity() -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            return (found := os.stat(path)).st_ino, found.st_mtime_ns
        return None

    def is_wanted() -> bool:
        return own is not None and identity() == own and os.path.exists(f"{pod_folder}/pod.json")

    own = identity()
    gc.disable()
    from podctl.remote.keeper.pool import Pool  # only now, with no collections

    gc.freeze()  # so that no collection goes through the libraries
    gc.enable()
    pool = Pool()
    pool.serve(endpoint, is_wanted, float(idle_seconds))
    if identity() == own:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    pool.close()
    os._exit(0)


if __name__ == "__main__":
    main()
