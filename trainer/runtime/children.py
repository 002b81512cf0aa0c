"""For the trainer's child processes."""

import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """A parent that is killed cannot end its children."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
