"""The command with which OpenSSH's own client reaches a worker just as podctl's connections do."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from podctl.pods.pod import Worker
from podctl.remote.wire import CONNECT_SECONDS
from trainer.spec.errors import WorkError


def ssh_command(worker: Worker, extra_options: Mapping[str, str]) -> list[str]:
    """It accepts only a host key that podctl has already pinned."""
    if not (program := shutil.which("ssh")):
        raise WorkError("attach needs the `ssh` command.", hint="Install OpenSSH's client.")
    options = {
        "HostKeyAlias": worker.host_key_alias,
        "UserKnownHostsFile": _path(worker.known_hosts),
        "GlobalKnownHostsFile": "/dev/null",
        "StrictHostKeyChecking": "yes",
        "CheckHostIP": "no",
        "UpdateHostKeys": "no",
        "BatchMode": "yes",  # What is typed goes to every pane, so no pane may ask for a password.
        "ConnectTimeout": f"{4 * CONNECT_SECONDS + worker.proxy_seconds:.0f}",
        "ServerAliveInterval": "5",
        # The default of OpenSSH 9 takes a tenth of a second for each worker.
        "KexAlgorithms": "^curve25519-sha256",
        **({} if worker.use_agent else {"IdentityAgent": "none"}),
        **({"ProxyCommand": literal(worker.proxy_command)} if worker.proxy_command else {}),
        **extra_options,
    }
    settings = [*options.items(), *(("IdentityFile", _path(key)) for key in worker.identity_files)]
    # `Worker` is already resolved, and a second pass through the configuration could resolve it again.
    start = [program, "-F", "/dev/null", "-tt", "-l", worker.user, "-p", str(worker.port)]
    return [*start, *(f"-o{name}={value}" for name, value in settings), "--", worker.address]


def literal(text: str) -> str:
    """ssh expands %h and the like in some options."""
    return text.replace("%", "%%")


def _path(path: Path) -> str:
    escaped = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{literal(escaped)}"'
