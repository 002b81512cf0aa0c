"""Raise the limit on open files. podctl opens a few per worker, and the trainer one per lane and source."""

import resource

_OPEN_FILES = 10_240  # This is the most that macOS allows. Its default is 256.


def allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
