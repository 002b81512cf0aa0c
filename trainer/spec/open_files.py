"""podctl opens a few files for each worker, and the trainer one for each lane and source."""

import resource

_WANTED = 10_240  # the most that macOS grants, which starts with 256


def allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
