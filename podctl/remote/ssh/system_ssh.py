"""The command with which OpenSSH's own client reaches a worker just as podctl's connections do."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from podctl.pods.ssh_config import in_quotes
from podctl.pods.workers import Worker
from podctl.remote.ssh.login import CERTIFICATE_SUFFIX, Identity
from podctl.remote.ssh.sockets import CONNECT_SECONDS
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
        **({"ProxyCommand": literal(worker.proxy_command)} if worker.proxy_command else {}),
        **extra_options,
    }
    settings = [
        *options.items(),
        *(("IdentityFile", _path(path)) for path in worker.identity_files),
        *(("CertificateFile", _path(path)) for path in worker.login.certificate_files),
    ]
    # `Worker` is already resolved, and a second pass through the configuration could resolve it again.
    start = [program, "-F", "/dev/null", "-tt", "-l", worker.user, "-p", str(worker.port)]
    return [*start, *(f"-o{name}={value}" for name, value in settings), "--", worker.address]


def login_options(worker: Worker, accepted: Sequence[Identity]) -> dict[str, str]:
    """With which ssh goes straight to the keys that have just worked: a server allows only a few tries."""
    agents = [each.signer for each in accepted if isinstance(each.signer, Path)]
    agent, forwarded = next(iter(agents), worker.login.ssh_agent), worker.login.forwarded_ssh_agent
    options = {
        "IdentitiesOnly": "yes" if all(each.is_named for each in accepted) else "no",
        "IdentityAgent": _path(agent) if agent else "none",
    }
    if accepted:  # The option's old name is the one that every version knows.
        options["PubkeyAcceptedKeyTypes"] = ",".join(
            name
            for each in accepted
            for name in (each.algorithm, each.algorithm.removesuffix(CERTIFICATE_SUFFIX))
        )
    if forwarded:
        options["ForwardAgent"] = "yes" if forwarded == agent else _path(forwarded)
    return options


def literal(text: str) -> str:
    """ssh expands %h and the like in some options."""
    return text.replace("%", "%%")


def _path(path: Path) -> str:
    return in_quotes(literal(str(path)))
