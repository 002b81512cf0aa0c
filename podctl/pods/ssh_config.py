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
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from podctl.home import home, socket_folder, write_private
from podctl.pods.host_names import Host
from podctl.pods.settings import SshSettings
from podctl.pods.workers import Gateway, LoginOptions, LoginStep, Worker, fingerprint
from trainer.spec.errors import RequestError, WorkError

Answer = dict[str, list[str]]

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
# What `ssh -G` prints for an option that is off or left alone.
_OFF = ("no", "false", "none")
_NOT_FOLLOWED = {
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
_OF_USE = (
    *("hostname", "port", "user", "proxycommand", "proxyjump", "hostkeyalias", "userknownhostsfile"),
    *("identityfile", "identitiesonly", "certificatefile", "identityagent", "forwardagent"),
    *("pkcs11provider", "securitykeyprovider", "requiredrsasize"),
    *("pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes"),  # its name before OpenSSH 8.5
    *map(str.lower, _NOT_FOLLOWED),
)
_MEMO_VERSION = 2
_FILE_READ = re.compile(r"^debug1: Reading configuration data (.*?)\r?$", re.MULTILINE)
# What lets an answer change while the files do not, or hosts differ in the files that they read.
_UNSTEADY = re.compile(
    rb"^\s*(match\b.*(exec|localnetwork)|canonicalizehostname|include\b.*%|[^#\n]*\$\{)", re.I | re.MULTILINE
)


def resolve_hosts(hosts: Sequence[Host], settings: SshSettings, pod_folder: Path) -> list[Worker]:
    """The settings' jump host overrides whatever proxy the configuration names."""
    jump, known_hosts = settings.jump, pod_folder / "known_hosts"
    config = settings.ssh_config or os.environ.get("PODCTL_SSH_CONFIG")
    ssh = ("ssh", "-F", os.path.abspath(config)) if config else ("ssh",)
    answers = _ask_about_all(ssh, list(map(_destination, hosts)), home() / "resolved" / pod_folder.name)
    through = functools.cache(functools.partial(_jump, ssh))
    configuration = functools.cache(lambda: _ask_with_digest(ssh, _destination(hosts[0]))[1])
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


def _read_login_options(answer: Mapping[str, Sequence[str]]) -> LoginOptions:
    options = {key: values[0] for key, values in answer.items()}
    named = options.get("identityagent", "SSH_AUTH_SOCK")
    agent = _socket("$SSH_AUTH_SOCK" if named == "SSH_AUTH_SOCK" else named, "none")
    forwarded = options.get("forwardagent", "no")
    algorithms = options.get("pubkeyacceptedalgorithms") or options.get("pubkeyacceptedkeytypes")
    provider = options.get("pkcs11provider", "none")
    return LoginOptions(
        ssh_agent=agent,
        # ssh forwards none at all if it has no SSH agent of its own.
        forwarded_ssh_agent=agent if forwarded == "yes" else agent and _socket(forwarded, "no"),
        identities_only=options.get("identitiesonly") == "yes",
        certificate_files=_existing(answer.get("certificatefile", [])),
        pkcs11_provider=None if provider == "none" else provider,
        security_key_provider=_value_of(options.get("securitykeyprovider", "")) or "internal",
        accepted_algorithms=tuple(algorithms.split(",")) if algorithms else None,
        min_rsa_bits=int(options.get("requiredrsasize", 0)),
        not_followed=tuple(
            (step, f"{name} {value}")
            for name, (step, inert) in _NOT_FOLLOWED.items()
            if (value := options.get(name.lower())) and value not in inert
        ),
    )


def _existing(paths: Iterable[str], or_with_suffix: str = "") -> tuple[Path, ...]:
    return tuple(
        Path(path).absolute()
        for path in map(os.path.expanduser, paths)
        if os.path.isfile(path) or os.path.isfile(path + or_with_suffix)
    )


def _value_of(option: str) -> str:
    """`$NAME` stands for a variable."""
    return os.environ.get(option[1:], "") if option.startswith("$") else option


def _socket(option: str, off: str) -> Path | None:
    path = "" if option == off else _value_of(option)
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
    """The start and the end of the ssh command to the last jump host, how to share it, and its digest."""
    *earlier, last = jumps.split(",")
    start = [*ssh, "-o", "BatchMode=yes", *(["-J", ",".join(earlier)] if earlier else [])]
    target = f"ssh://{last.removeprefix('ssh://')}"
    folder = socket_folder()
    answer, digest = _ask_with_digest(ssh, [target])
    # A connection that the user shares already may be the only way in, as with a second factor.
    if folder is None or answer.get("controlpath", ["none"]) != ["none"]:
        return start, target, None, digest
    socket = folder / fingerprint(home(), start, target)
    start += ["-S", str(socket)]
    options = [f"-o{option}" for option in _GATEWAY_OPTIONS]
    gateway = Gateway((*start, *options, "-N", "-f", target), socket, digest)
    return [*start, "-oControlMaster=no"], target, gateway, digest


def _ask_about_all(ssh: Sequence[str], destinations: list[list[str]], memo: Path) -> list[Answer]:
    """The first is always asked. If its answer and the files behind it are as before, so are the others'."""
    if len(destinations) < 2:
        return [_ask(ssh, destination)[0] for destination in destinations]
    first, log = _ask([*ssh, "-v"], destinations[0])
    key = _key([_MEMO_VERSION, ssh, destinations, first], _FILE_READ.findall(log))
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if key:
            return json.loads(memo.read_bytes())[key]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        answers = [first, *pool.map(lambda destination: _ask(ssh, destination)[0], destinations[1:])]
    with contextlib.suppress(OSError):
        if key:
            write_private(memo, json.dumps({key: answers}).encode())
    return answers


def _ask_with_digest(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
    """The digest changes with the answer, with any file that ssh reads, and with the SSH agent.

    It cannot cover what else a proxy command reads, such as `$AWS_PROFILE`. That needs `exec --fresh`.
    """
    answer, log = _ask([*ssh, "-v"], destination)
    contents = _contents(_FILE_READ.findall(log))
    return answer, fingerprint(answer, contents, os.environ.get("SSH_AUTH_SOCK"))


def _key(question: object, paths: list[str]) -> str | None:
    contents = _contents(paths)
    if contents is None or any(map(_UNSTEADY.search, contents)):
        return None
    return fingerprint(question, paths, contents)


def _contents(paths: list[str]) -> list[bytes] | None:
    try:
        return [Path(path).read_bytes() for path in paths]
    except OSError:
        return None


def in_quotes(value: str) -> str:
    """As one word of an option."""
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _ask(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
    options, log = _dump(ssh, destination)
    for key in options.keys() & {"identityfile", "certificatefile"}:
        options[key] = [_expanded(ssh, destination, path) for path in options[key]]
    return options, log


def _expanded(ssh: Sequence[str], destination: Sequence[str], path: str) -> str:
    """ssh prints a key's path as it was written, but fills in the same tokens in a `ControlPath`."""
    if "%" in path or "${" in path:
        with contextlib.suppress(RequestError):
            asking = [*ssh, f"-oControlPath={in_quotes(f'/{path}')}"]
            return _dump(asking, destination)[0]["controlpath"][0][1:]
    return path


def _dump(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
    try:
        answer = subprocess.run(
            [*ssh, "-G", "-T", *destination],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise WorkError("This pod needs the `ssh` command.", hint="Install OpenSSH's client.") from None
    if answer.returncode:
        reason = re.sub(r"(?m)^(debug\d: |OpenSSH_).*\n", "", answer.stderr).strip()
        raise RequestError(f"ssh cannot resolve {destination[-1]}: {reason}")
    options: Answer = {}
    for line in answer.stdout.splitlines():
        key, _, value = line.partition(" ")
        if key in _OF_USE:
            options.setdefault(key, []).append(value)
    return options, answer.stderr
