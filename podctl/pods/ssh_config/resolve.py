"""How the user's own `ssh` would reach a host, so that podctl's connections and panes agree with it."""

import functools
import getpass
import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from podctl.home import home, socket_folder
from podctl.pods.login_options import existing, read_login_options
from podctl.pods.settings import SshSettings
from podctl.pods.ssh_config.dump import ask_ssh_about_all, ask_ssh_with_digest
from podctl.pods.ssh_config.host_names import Host
from podctl.pods.workers import Gateway, Worker

# The shared connection ends a little after its last user, or when the jump host stops answering.
_GATEWAY_OPTIONS = (
    "ControlMaster=yes",
    "ControlPersist=5",
    "ConnectTimeout=8",
    "ServerAliveInterval=3",
    "ClearAllForwardings=yes",
)
# So that a worker's wait for its banner outlasts a frozen shared connection, which ends within 12 s.
_SECONDS_FOR_A_GATEWAY_TO_END = 4


def resolve_hosts(
    hosts: Sequence[Host], settings: SshSettings, known_hosts: Path, jump: str | None = None
) -> list[Worker]:
    """`jump` overrides whatever proxy the configuration names."""
    config = settings.ssh_config or os.environ.get("PODCTL_SSH_CONFIG")
    ssh = ("ssh", "-F", os.path.abspath(config)) if config else ("ssh",)
    answers = ask_ssh_about_all(
        ssh, list(map(_destination, hosts)), home() / "resolved" / known_hosts.parent.name
    )
    through = functools.cache(functools.partial(_jump, ssh))
    configuration = functools.cache(lambda: ask_ssh_with_digest(ssh, _destination(hosts[0]))[1])
    workers = []
    for index, (host, listed) in enumerate(zip(hosts, answers, strict=True)):
        options = {key: values[0] for key, values in listed.items()}
        address, port, user = options["hostname"], int(options["port"]), options["user"]
        expand = functools.partial(_expand, {"h": address, "p": str(port), "r": user, "n": host.name})
        proxy, gateway, digest = None, None, ""
        if not jump and options.get("proxycommand", "none") != "none":
            proxy = expand(options["proxycommand"])
            digest = configuration()
        elif (jumps := jump or options.get("proxyjump", "none")) != "none":
            start, target, gateway, digest = through(jumps)
            proxy = shlex.join([*start, "-W", f"[{address}]:{port}", target])
        keys = (settings.identity,) if settings.identity else None
        workers.append(
            Worker(
                index=index,
                address=address,
                port=port,
                user=user,
                identity_files=keys or existing(listed.get("identityfile", []), or_with_suffix=".pub"),
                known_hosts=known_hosts,
                host_key_alias=options.get("hostkeyalias")
                or (address if port == 22 else f"[{address}]:{port}"),
                users_known_hosts=existing(map(expand, options.get("userknownhostsfile", "").split())),
                login=read_login_options(listed),
                proxy_command=proxy,
                gateway=gateway,
                proxy_settings=digest,
                proxy_seconds=_SECONDS_FOR_A_GATEWAY_TO_END if gateway else 0,
            )
        )
    return workers


def _destination(host: Host) -> list[str]:
    return [
        *(["-l", host.user] if host.user else []),
        *(["-p", str(host.port)] if host.port else []),
        host.name,
    ]


def _expand(tokens: dict[str, str], text: str) -> str:
    def replace(token: re.Match[str]) -> str:
        return {**tokens, "d": str(Path.home()), "u": getpass.getuser(), "%": "%"}.get(token[1], token[0])

    return re.sub(r"%(.)", replace, text)


def _jump(ssh: Sequence[str], jumps: str) -> tuple[list[str], str, Gateway | None, str]:
    """The start and the end of the ssh command to the last jump host, how to share it, and its digest."""
    *earlier, last = jumps.split(",")
    start = [*ssh, "-o", "BatchMode=yes", *(["-J", ",".join(earlier)] if earlier else [])]
    target = f"ssh://{last.removeprefix('ssh://')}"
    folder = socket_folder()
    answer, digest = ask_ssh_with_digest(ssh, [target])
    # A connection that the user shares already may be the only way in, as with a second factor.
    if folder is None or answer.get("controlpath", ["none"]) != ["none"]:
        return start, target, None, digest
    socket = folder / hashlib.sha256(repr((home(), start, target)).encode()).hexdigest()[:16]
    start += ["-S", str(socket)]
    options = [f"-o{option}" for option in _GATEWAY_OPTIONS]
    gateway = Gateway((*start, *options, "-N", "-f", target), socket, digest)
    return [*start, "-oControlMaster=no"], target, gateway, digest
