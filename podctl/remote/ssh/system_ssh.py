"""Build the OpenSSH command that reaches a worker in the same way as podctl's own connections."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from podctl.pods.ssh_config import quote_option
from podctl.pods.workers import Worker
from podctl.remote.ssh.login import CERTIFICATE_SUFFIX, Identity
from podctl.remote.ssh.sockets import CONNECT_SECONDS
from trainer.spec.errors import WorkError


def ssh_command(worker: Worker, extra_options: Mapping[str, str]) -> list[str]:
    """Return the ssh command for a worker. It accepts only a host key that podctl has already pinned."""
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
        # OpenSSH 9's default key exchange takes a tenth of a second for each worker.
        "KexAlgorithms": "^curve25519-sha256",
        **({"ProxyCommand": escape_percent(worker.proxy_command)} if worker.proxy_command else {}),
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
    """Return options that make ssh try only the keys that just worked, since a server allows few tries."""
    sockets = [identity.signer for identity in accepted if isinstance(identity.signer, Path)]
    ssh_agent = sockets[0] if sockets else worker.login.ssh_agent
    options = {
        "IdentitiesOnly": "yes" if all(identity.is_named for identity in accepted) else "no",
        "IdentityAgent": _path(ssh_agent) if ssh_agent else "none",
    }
    if accepted:  # The option's old name is the one that every version knows.
        options["PubkeyAcceptedKeyTypes"] = ",".join(
            name
            for identity in accepted
            for name in (identity.algorithm, identity.algorithm.removesuffix(CERTIFICATE_SUFFIX))
        )
    if forwarded := worker.login.forwarded_ssh_agent:
        options["ForwardAgent"] = "yes" if forwarded == ssh_agent else _path(forwarded)
    return options


def escape_percent(text: str) -> str:
    """Keep ssh from expanding tokens such as %h, as it does in some options."""
    return text.replace("%", "%%")


def _path(path: Path) -> str:
    return quote_option(escape_percent(str(path)))
