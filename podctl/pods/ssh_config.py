"""Find how the user's own `ssh` would reach a host, so that podctl's connections and panes agree with it.

podctl asks `ssh -G`, since paramiko's own reading of ssh_config silently skips `Include` and more.
"""

import contextlib
import functools
import getpass
import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from podctl.home import home, socket_folder, write_private
from podctl.pods.host_names import Host
from podctl.pods.settings import SshSettings
from podctl.pods.workers import Gateway, LoginOptions, LoginStep, Worker, fingerprint
from trainer.spec.errors import RequestError, WorkError

SshOptions = dict[str, list[str]]  # the output of `ssh -G`, by lower-case option name

# The shared connection ends a little after its last user, or when the jump host stops answering.
_GATEWAY_OPTIONS = (
    "ControlMaster=yes",
    "ControlPersist=5",
    "ConnectTimeout=8",
    "ServerAliveInterval=3",
    "ClearAllForwardings=yes",
)
# A worker waits this much longer for its banner, to outlast a frozen gateway, which exits within 12 s.
_SECONDS_FOR_A_GATEWAY_TO_END = 4
# `ssh -G` prints one of these for an option that is off or unset.
_OFF = ("no", "false", "none")
# podctl ignores these options. Each has the step that it affects, and the values at which it has no effect.
_IGNORED = {
    "AddressFamily": (LoginStep.CONNECTING, ("any",)),
    "BindAddress": (LoginStep.CONNECTING, ()),
    "BindInterface": (LoginStep.CONNECTING, ()),
    "ConnectionAttempts": (LoginStep.CONNECTING, ("1",)),
    "ConnectTimeout": (LoginStep.CONNECTING, _OFF),
    "ProxyUseFdpass": (LoginStep.CONNECTING, _OFF),
    "KnownHostsCommand": (LoginStep.HOST_KEY, _OFF),
    "NoHostAuthenticationForLocalhost": (LoginStep.HOST_KEY, _OFF),
    "StrictHostKeyChecking": (LoginStep.HOST_KEY, ("ask", "true", "yes", "accept-new")),
    "VerifyHostKeyDNS": (LoginStep.HOST_KEY, _OFF),
    "AddKeysToAgent": (LoginStep.AUTHENTICATION, _OFF),
    "ControlPath": (LoginStep.AUTHENTICATION, _OFF),
    "GSSAPIAuthentication": (LoginStep.AUTHENTICATION, _OFF),
    "GSSAPIKeyExchange": (LoginStep.AUTHENTICATION, _OFF),
    "HostbasedAuthentication": (LoginStep.AUTHENTICATION, _OFF),
    "KbdInteractiveDevices": (LoginStep.AUTHENTICATION, ()),
    "PreferredAuthentications": (LoginStep.AUTHENTICATION, ("publickey",)),
    "PubkeyAuthentication": (LoginStep.AUTHENTICATION, ("true", "yes", "unbound")),
    "UseKeychain": (LoginStep.AUTHENTICATION, _OFF),
}
_RELEVANT = (
    *("hostname", "port", "user", "proxycommand", "proxyjump", "hostkeyalias", "userknownhostsfile"),
    *("identityfile", "identitiesonly", "certificatefile", "identityagent", "forwardagent"),
    *("pkcs11provider", "securitykeyprovider", "requiredrsasize"),
    *("pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes"),  # The second is the name before OpenSSH 8.5.
    *map(str.lower, _IGNORED),
)
_CACHE_VERSION = 2
_FILE_READ = re.compile(r"^debug1: Reading configuration data (.*?)\r?$", re.MULTILINE)
# With these directives, the options can change while the files do not, or each host can read other files.
_UNCACHEABLE = re.compile(
    rb"^\s*(match\b.*(exec|localnetwork)|canonicalizehostname|include\b.*%|[^#\n]*\$\{)", re.I | re.MULTILINE
)


def resolve_hosts(hosts: Sequence[Host], settings: SshSettings, pod_folder: Path) -> list[Worker]:
    """Return a worker for each host. A jump host in `settings` overrides any proxy in the ssh config."""
    jump, known_hosts = settings.jump, pod_folder / "known_hosts"
    config = settings.ssh_config or os.environ.get("PODCTL_SSH_CONFIG")
    ssh = ("ssh", "-F", os.path.abspath(config)) if config else ("ssh",)
    resolved = _query_all(ssh, list(map(_destination, hosts)), home() / "resolved" / pod_folder.name)
    route_through = functools.cache(functools.partial(_jump, ssh))
    config_digest = functools.cache(lambda: _query_with_digest(ssh, _destination(hosts[0]))[1])
    workers = []
    for index, (host, listed) in enumerate(zip(hosts, resolved, strict=True)):
        options = {key: values[0] for key, values in listed.items()}
        address, port, user = options["hostname"], int(options["port"]), options["user"]
        expand = functools.partial(_expand, {"h": address, "p": str(port), "r": user, "n": host.name})
        proxy, gateway, digest = None, None, ""
        if not jump and options.get("proxycommand", "none") != "none":
            proxy = expand(options["proxycommand"])
            digest = config_digest()
        elif (jumps := jump or options.get("proxyjump", "none")) != "none":
            start, target, gateway, digest = route_through(jumps)
            proxy = shlex.join([*start, "-W", f"[{address}]:{port}", target])
        keys = (settings.identity,) if settings.identity else None
        workers.append(
            Worker(
                index=index,
                address=address,
                port=port,
                user=user,
                identity_files=keys or _existing(listed.get("identityfile", []), or_with_suffix=".pub"),
                known_hosts=known_hosts,
                host_key_alias=options.get("hostkeyalias")
                or (address if port == 22 else f"[{address}]:{port}"),
                users_known_hosts=_existing(map(expand, options.get("userknownhostsfile", "").split())),
                login=_read_login_options(listed),
                proxy_command=proxy,
                gateway=gateway,
                proxy_settings=digest,
                proxy_seconds=_SECONDS_FOR_A_GATEWAY_TO_END if gateway else 0,
            )
        )
    return workers


def _read_login_options(listed: SshOptions) -> LoginOptions:
    options = {key: values[0] for key, values in listed.items()}
    named = options.get("identityagent", "SSH_AUTH_SOCK")
    ssh_agent = _socket("$SSH_AUTH_SOCK" if named == "SSH_AUTH_SOCK" else named, "none")
    forward = options.get("forwardagent", "no")
    forwarded = ssh_agent if forward == "yes" else _socket(forward, "no")
    algorithms = options.get("pubkeyacceptedalgorithms") or options.get("pubkeyacceptedkeytypes")
    provider = options.get("pkcs11provider", "none")
    return LoginOptions(
        ssh_agent=ssh_agent,
        forwarded_ssh_agent=forwarded if ssh_agent else None,  # ssh forwards one only if it uses one.
        identities_only=options.get("identitiesonly") == "yes",
        certificate_files=_existing(listed.get("certificatefile", [])),
        pkcs11_provider=None if provider == "none" else provider,
        security_key_provider=_expand_variable(options.get("securitykeyprovider", "")) or "internal",
        accepted_algorithms=tuple(algorithms.split(",")) if algorithms else None,
        min_rsa_bits=int(options.get("requiredrsasize", 0)),
        ignored=tuple(
            (step, f"{name} {value}")
            for name, (step, harmless) in _IGNORED.items()
            if (value := options.get(name.lower())) and value not in harmless
        ),
    )


def _existing(paths: Iterable[str], or_with_suffix: str = "") -> tuple[Path, ...]:
    return tuple(
        Path(path).absolute()
        for path in map(os.path.expanduser, paths)
        if os.path.isfile(path) or os.path.isfile(path + or_with_suffix)
    )


def _expand_variable(option: str) -> str:
    return os.environ.get(option[1:], "") if option.startswith("$") else option


def _socket(option: str, off: str) -> Path | None:
    path = "" if option == off else _expand_variable(option)
    return Path(os.path.expanduser(path)).absolute() if path else None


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
    """Return the ssh command's start and its target for the last jump host, the gateway, and a digest."""
    *earlier, last = jumps.split(",")
    start = [*ssh, "-o", "BatchMode=yes", *(["-J", ",".join(earlier)] if earlier else [])]
    target = f"ssh://{last.removeprefix('ssh://')}"
    folder = socket_folder()
    options, digest = _query_with_digest(ssh, [target])
    # If the user already shares a connection, use it: it may be the only way in, as with a second factor.
    if folder is None or options.get("controlpath", ["none"]) != ["none"]:
        return start, target, None, digest
    socket = folder / fingerprint(home(), start, target)
    start += ["-S", str(socket)]
    flags = [f"-o{option}" for option in _GATEWAY_OPTIONS]
    gateway = Gateway((*start, *flags, "-N", "-f", target), socket, digest)
    return [*start, "-oControlMaster=no"], target, gateway, digest


def _query_all(ssh: Sequence[str], destinations: list[list[str]], cache: Path) -> list[SshOptions]:
    """Query the first host. If its options and the config files are unchanged, use the cache for the rest."""
    if len(destinations) < 2:
        return [_query(ssh, destination)[0] for destination in destinations]
    first, log = _query([*ssh, "-v"], destinations[0])
    paths = _FILE_READ.findall(log)
    contents = _contents(paths)
    is_cacheable = contents is not None and not any(map(_UNCACHEABLE.search, contents))
    key = fingerprint([_CACHE_VERSION, ssh, destinations, first], paths, contents)
    if is_cacheable:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(cache.read_bytes())[key]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        resolved = [first, *pool.map(lambda destination: _query(ssh, destination)[0], destinations[1:])]
    if is_cacheable:
        with contextlib.suppress(OSError):
            write_private(cache, json.dumps({key: resolved}).encode())
    return resolved


def _query_with_digest(ssh: Sequence[str], destination: Sequence[str]) -> tuple[SshOptions, str]:
    """Return the options, and a digest of them, the files that ssh read, and the SSH agent's socket.

    The digest cannot cover what else a proxy command reads, such as `$AWS_PROFILE`. A change to that needs
    `exec --fresh`.
    """
    options, log = _query([*ssh, "-v"], destination)
    contents = _contents(_FILE_READ.findall(log))
    return options, fingerprint(options, contents, os.environ.get("SSH_AUTH_SOCK"))


def _contents(paths: list[str]) -> list[bytes] | None:
    try:
        return [Path(path).read_bytes() for path in paths]
    except OSError:
        return None


def quote_option(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _query(ssh: Sequence[str], destination: Sequence[str]) -> tuple[SshOptions, str]:
    options, log = _dump(ssh, destination)
    for key in options.keys() & {"identityfile", "certificatefile"}:
        options[key] = [_expand_key_path(ssh, destination, path) for path in options[key]]
    return options, log


def _expand_key_path(ssh: Sequence[str], destination: Sequence[str], path: str) -> str:
    """Expand a key's path. `ssh -G` prints it as written, but expands the same tokens in a `ControlPath`."""
    if "%" in path or "${" in path:
        with contextlib.suppress(RequestError):
            command = [*ssh, f"-oControlPath={quote_option(f'/{path}')}"]
            return _dump(command, destination)[0]["controlpath"][0][1:]
    return path


def _dump(ssh: Sequence[str], destination: Sequence[str]) -> tuple[SshOptions, str]:
    try:
        result = subprocess.run(
            [*ssh, "-G", "-T", *destination],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise WorkError("This pod needs the `ssh` command.", hint="Install OpenSSH's client.") from None
    if result.returncode:
        reason = re.sub(r"(?m)^(debug\d: |OpenSSH_).*\n", "", result.stderr).strip()
        raise RequestError(f"ssh cannot resolve {destination[-1]}: {reason}")
    options: SshOptions = {}
    for line in result.stdout.splitlines():
        key, _, value = line.partition(" ")
        if key in _RELEVANT:
            options.setdefault(key, []).append(value)
    return options, result.stderr
